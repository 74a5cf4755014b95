#include "publish/earlier_output.h"

#include <algorithm>

#include "base/fail.h"
#include "formats/open.h"
#include "formats/side_files.h"
#include "frameworks/conventions.h"
#include "model/provenance.h"
#include "publish/inventory.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Whether `file` is a shard that could hold a provenance record, but has none. ckavg puts the
// record in each shard that is a checkpoint of its own, so such a shard was written by a trainer.
bool has_lost_its_record(const Location& file) {
  const bool stands_alone =
      file.extension() == ".bin" || is_checkpoint_suffix(file.extension().native());
  if (!stands_alone || !is_weight_file(file.filename().native())) return false;
  try {
    const Metadata metadata = open_checkpoint_file(open_input(file), Scope::metadata)->metadata;
    return metadata.has_room_for_provenance && metadata.provenance.empty();
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return false;
  }
}

// Returns the latest modification time that an unchanged file could have. Version 1 of the record
// has no checksums, so a file that is newer than the record counts as changed, unless a slow copy
// of the folder could explain the difference.
int64_t latest_time_if_unchanged(const Snapshot& files) {
  constexpr int64_t kNanosecondsForAByte = 100;
  int64_t latest = files.at(kProvenanceFile).modified + 2'000'000'000;
  for (const auto& [name, version] : files) {
    latest += static_cast<int64_t>(version.size) * kNanosecondsForAByte;
  }
  return latest;
}

}  // namespace

EarlierOutput examine_earlier_output(const Location& folder, const Snapshot& files,
                                     bool reads_files, const RunOptions& options) {
  const std::string record = files.contains(kProvenanceFile) ? read_folder_provenance(folder) : "";
  EarlierOutput earlier{.has_record = !record.empty()};
  const Contents recorded = earlier.has_record ? listed_contents(record) : Contents();
  const int64_t latest = earlier.has_record ? latest_time_if_unchanged(files) : 0;
  std::vector<std::string> to_read;
  for (const auto& [name, version] : files) {
    const auto found = recorded.find(as_listed(name));
    if (found == recorded.end()) {
      if (!earlier.has_record || name != kProvenanceFile) earlier.added.push_back(name);
    } else if (version.is_link) {
      continue;  // Replacing a link loses no bytes.
    } else if (found->second.empty()) {
      if (version.modified > latest || has_lost_its_record(folder / name))
        earlier.changed.push_back(name);
    } else if (!found->second.starts_with(fmt::format("{}-", version.size))) {
      earlier.changed.push_back(name);
    } else {
      to_read.push_back(name);
    }
  }
  earlier.lacks_weights = std::ranges::any_of(recorded, [&](const auto& file) {
    return is_weight_file(Location(file.first).filename().native()) && !files.contains(file.first);
  });
  if (!reads_files || !earlier.changed.empty()) return earlier;
  for (const auto& [name, description] : read_contents(folder, to_read, options)) {
    if (description != recorded.at(as_listed(name))) earlier.changed.push_back(name);
  }
  return earlier;
}

}  // namespace ckavg
