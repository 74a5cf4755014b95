#include "publish/inventory.h"

#include <algorithm>

#include "engine/engine.h"
#include "formats/open.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg {

Inventory::Inventory(const Location& checkpoint) : Inventory(paths_of_checkpoint(checkpoint)) {}

Inventory::Inventory(const std::vector<Location>& locations) {
  for (const Location& location : locations) {
    Snapshot snapshot = snapshot_of(location);
    if (snapshot.empty()) continue;
    const bool leads_to_folder =
        snapshot.contains("") && snapshot[""].is_link && is_folder(location);
    add_files(location, leads_to_folder ? snapshot_of(resolved(location)) : snapshot);
    parts_.emplace_back(location, std::move(snapshot));
  }
}

void Inventory::add_files(const Location& location, const Snapshot& snapshot) {
  for (const auto& [name, version] : snapshot) {
    const Location file = file_in(location, name);
    if (!version.is_link) {
      files_[file] = version;
    } else if (const Status target = status_of(file); target.kind == Status::Kind::file) {
      files_[file] = target.version;
    }
  }
}

Inventory Inventory::retaken() const { return Inventory(locations()); }

uint64_t Inventory::bytes() const {
  uint64_t total = 0;
  for (const auto& [file, version] : files_) total += version.size;
  return total;
}

int64_t Inventory::modified() const {
  int64_t newest = 0;
  for (const auto& [file, version] : files_) newest = std::max(newest, version.modified);
  return newest;
}

Snapshot Inventory::snapshot() const {
  if (parts_.size() == 1) return parts_.front().second;
  Snapshot all;
  for (const auto& [location, snapshot] : parts_) {
    for (const auto& [name, version] : snapshot) all[file_in(location.filename(), name)] = version;
  }
  return all;
}

std::vector<Location> Inventory::locations() const {
  std::vector<Location> locations;
  for (const auto& [location, snapshot] : parts_) locations.push_back(location);
  return locations;
}

std::string Inventory::versions() const {
  if (empty()) return {};
  std::string text;
  for (const auto& [name, version] : snapshot()) text += name + '\0';
  for (const auto& [file, version] : files_) {
    text += fmt::format("{} {} {}\n", version.size, version.modified, version.tag);
  }
  return digest_of(text);
}

std::string Inventory::read_contents(const RunOptions& options) const {
  if (empty()) return {};
  Contents links;
  std::vector<std::string> names;
  for (const auto& [name, version] : snapshot()) {
    if (version.is_link) {
      links[name] = "link";
    } else {
      names.push_back(name);
    }
  }
  const Location& first = parts_.front().first;
  Contents contents =
      ckavg::read_contents(parts_.size() == 1 ? first : first.parent_path(), names, options);
  contents.merge(links);
  return digest_of(contents);
}

std::string Inventory::read_fingerprint() const {
  constexpr uint64_t kSamples = 16;
  constexpr uint64_t kSampleSize = 4096;
  constexpr uint64_t kTailSize = uint64_t{256} << 10U;
  uint32_t sum = 0;
  for (const auto& [location, version] : files_) {
    const SourcePtr file = open_input(location);
    const uint64_t tail = file->size() - std::min(file->size(), kTailSize);
    std::vector<Span> spans;
    for (uint64_t i = 0; i < kSamples && tail > 0; ++i) {
      spans.push_back({file.get(), tail / kSamples * i, kSampleSize});
    }
    spans.push_back({file.get(), tail, file->size() - tail});
    const Fetch fetch(spans);
    // Do not use CRC32: the CRC32 of bytes that end in their own CRC32, as zip records do, is a
    // constant.
    for (const Span& span : spans)
      sum = checksum(Crc::crc32c, file->read(span.offset, span.size), sum);
  }
  return files_.empty() ? std::string() : describe_contents(bytes(), sum);
}

bool Inventory::remove() const {
  return std::ranges::all_of(parts_, [](const auto& part) {
    return store_of(part.first).remove(part.first, part.second);
  });
}

std::string digest_of(const Contents& contents) {
  std::string text;
  for (const auto& [name, description] : contents) text += name + '\0' + description + '\0';
  return digest_of(text);
}

Contents read_contents(const Location& location, const std::vector<std::string>& names,
                       const RunOptions& options) {
  std::vector<RecordPtr> files;
  for (const std::string& name : names) {
    files.push_back(whole_record(open_input(file_in(location, name))));
  }
  const std::vector<uint32_t> checksums = checksums_of(files, Crc::crc32c, options);
  Contents contents;
  for (size_t i = 0; i < names.size(); ++i) {
    contents[names[i]] = describe_contents(files[i]->size, checksums[i]);
  }
  return contents;
}

}  // namespace ckavg
