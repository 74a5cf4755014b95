// torch.save's zip. All records are in one folder, of any name:
//
//   data.pkl      the pickle
//   byteorder     "little" or "big"
//   data/KEY      a storage's raw bytes
//   version       "3\n"
//   ckavg.json    ours, which torch.load ignores

#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "codec/zip.h"
#include "formats/torch/archive.h"

namespace ckavg::pytorch {
namespace {

constexpr std::string_view kPickleName = "data.pkl";
constexpr std::string_view kStorageFolder = "data/";
constexpr std::string_view kProvenanceName = "ckavg.json";

// These members describe the input's own byte layout or identity, and would be wrong in an output.
// With .format_version, a loader may compute the storages' offsets without reading the headers, and
// would read garbage from any layout but torch's own.
bool is_stale_when_copied(std::string_view name) {
  return is_one_of(name, {".format_version", ".storage_alignment", ".data/serialization_id"});
}

RecordPtr text_record(std::string text) {
  return whole_record(source_from_bytes("the output", std::move(text)));
}

void check_supported(const Archive& archive) {
  if (archive.extras.contains("constants.pkl")) {
    fail(ErrorKind::unsupported,
         "it is a TorchScript archive. Save the model's state_dict() with torch.save");
  }
  const auto order = archive.extras.find("byteorder");
  if (order != archive.extras.end() && order->second->read() != "little") {
    fail(ErrorKind::unsupported,
         "it was saved on a big-endian machine. Load it with torch and save it again here");
  }
}

// Returns the long runs of the donor's members that the output only copies. The output holds these
// runs byte for byte, with the donor's headers, because a server copies only ranges of several
// megabytes, and most tensors are smaller. A local output does the same, so that the bytes do not
// depend on the store.
std::vector<zip::MemberRun> find_copied_runs(const Archive& donor,
                                             const std::vector<OutputStorage>& storages) {
  constexpr uint64_t kLeastRun = 16 * limits::kMiB;
  if (!donor.zip) return {};
  std::unordered_set<const Record*> copied;
  for (const OutputStorage& storage : storages) {
    const auto* record = std::get_if<RecordPtr>(&storage.content);
    if (record != nullptr && *record == donor.find_storage(storage.key))
      copied.insert(record->get());
  }
  return donor.zip->find_runs(copied, kLeastRun);
}

// Lays out a zip in which a range is a member's data, or else lies between the members of a run.
class ZipLayout {
 public:
  void add(const std::string& name, const Content& content) {
    const auto* record = std::get_if<RecordPtr>(&content);
    const uint64_t offset = record != nullptr ? frames_->builder.add_copy(name, **record)
                                              : frames_->builder.add(name, size_of(content));
    add_data(offset, content, /*needs_header=*/true);
  }

  void add(const zip::MemberRun& run) {
    const uint64_t offset = frames_->builder.add_run(run);
    for (const zip::MemberRun::Member& member : run.members) {
      add_data(offset + (member.data->offset - run.start()), member.data,
               /*needs_header=*/&member == &run.members.front());
      file_.ranges.push_back({offset + (member.gap->offset - run.start()), member.gap});
    }
  }

  OutputFile finish() && {
    file_.size = frames_->builder.size();
    file_.frame_range = [frames = frames_](size_t number, const Range& range) {
      const auto member = frames->headers.find(number);
      if (member == frames->headers.end()) return std::vector<Patch>();
      return std::vector{frames->builder.header(member->second, range.checksum)};
    };
    file_.frame = [frames = frames_](const OutputFile& self, const Layout& /*all*/) {
      std::vector<uint32_t> checksums;
      for (const size_t range : frames->data_ranges)
        checksums.push_back(self.ranges[range].checksum);
      return std::vector{frames->builder.ending(checksums)};
    };
    return std::move(file_);
  }

 private:
  struct Frames {
    zip::Builder builder;
    std::vector<size_t> data_ranges;             // For each member, the number of its range.
    std::unordered_map<size_t, size_t> headers;  // For each range that needs a header, its member.
  };

  void add_data(uint64_t offset, const Content& content, bool needs_header) {
    if (needs_header) frames_->headers.emplace(file_.ranges.size(), frames_->data_ranges.size());
    frames_->data_ranges.push_back(file_.ranges.size());
    file_.ranges.push_back({offset, content, Crc::crc32});
  }

  OutputFile file_;
  std::shared_ptr<Frames> frames_ = std::make_shared<Frames>();
};

}  // namespace

bool is_zip(std::string_view head) { return head.starts_with(zip::kLocalHeader); }

Archive read_zip(const SourcePtr& source, uint64_t start, uint64_t size) {
  const auto zip = std::make_shared<zip::Reader>(source, start, size);
  const std::string_view first = zip->names().empty() ? "" : zip->names().front();
  const std::string_view folder = first.substr(0, first.find('/') + 1);
  Archive archive{.zip = zip, .folder = std::string(folder)};
  archive.find_storage = [zip, prefix = std::string(folder).append(kStorageFolder)](
                             std::string_view key) { return zip->find(prefix + std::string(key)); };
  for (const std::string_view path : zip->names()) {
    if (!path.starts_with(folder)) continue;
    const std::string_view name = path.substr(folder.size());
    if (name == kPickleName) {
      archive.pickle = zip->find(path);
    } else if (name == kProvenanceName) {
      archive.provenance = zip->find(path);
    } else if (!name.starts_with(kStorageFolder) && !is_stale_when_copied(name)) {
      archive.extras.emplace(name, zip->find(path));
    }
  }
  if (!archive.pickle) {
    fail(ErrorKind::corrupt,
         "it is a zip archive, but not a PyTorch checkpoint: it holds {} and no data.pkl",
         quote(first));
  }
  check_supported(archive);
  return archive;
}

OutputFile lay_out_zip(const Archive& donor, const RecordPtr& pickle,
                       const std::vector<OutputStorage>& storages, const std::string& provenance) {
  std::map<std::string, RecordPtr> extras = donor.extras;
  if (!extras.contains(".data/version")) extras.emplace("version", text_record("3\n"));
  extras.emplace("byteorder", text_record("little"));
  if (!provenance.empty()) extras.emplace(kProvenanceName, text_record(provenance));

  const std::vector<zip::MemberRun> runs = find_copied_runs(donor, storages);
  std::unordered_set<std::string_view> names_in_runs;
  for (const zip::MemberRun& run : runs) {
    for (const zip::MemberRun::Member& member : run.members) names_in_runs.insert(member.name);
  }
  // The folder is never named after the output, so that the bytes do not depend on that name. The
  // headers within a run name the donor's folder.
  const std::string folder = runs.empty() ? "archive/" : donor.folder;
  ZipLayout layout;
  layout.add(folder + std::string(kPickleName), pickle);
  for (const OutputStorage& storage : storages) {
    const std::string name = fmt::format("{}{}{}", folder, kStorageFolder, storage.key);
    if (!names_in_runs.contains(name)) layout.add(name, storage.content);
  }
  for (const zip::MemberRun& run : runs) layout.add(run);
  for (const auto& [name, record] : extras) layout.add(folder + name, record);
  return std::move(layout).finish();
}

}  // namespace ckavg::pytorch
