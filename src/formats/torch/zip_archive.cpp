// torch.save's zip. All records are in one folder, of any name:
//
//   data.pkl      the pickle
//   byteorder     "little" or "big"
//   data/KEY      a storage's raw bytes
//   version       "3\n"
//   ckavg.json    ours, which torch.load ignores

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

}  // namespace

bool is_zip(std::string_view head) { return head.starts_with(zip::kLocalHeader); }

Archive read_zip(const SourcePtr& source, uint64_t start, uint64_t size) {
  const auto zip = std::make_shared<zip::Reader>(source, start, size);
  const std::string_view first = zip->names().empty() ? "" : zip->names().front();
  const std::string_view folder = first.substr(0, first.find('/') + 1);
  Archive archive;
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

  OutputFile file;
  const auto builder = std::make_shared<zip::Builder>();
  // The folder's name is fixed, so that the bytes do not depend on the output's name.
  const auto add = [&](std::string_view name, const Content& content) {
    const std::string path = fmt::format("archive/{}", name);
    const auto* record = std::get_if<RecordPtr>(&content);
    const uint64_t offset = record != nullptr ? builder->add_copy(path, **record)
                                              : builder->add(path, size_of(content));
    file.ranges.push_back({offset, content, Crc::crc32});
  };
  add(kPickleName, pickle);
  for (const OutputStorage& storage : storages) {
    add(std::string(kStorageFolder) + storage.key, storage.content);
  }
  for (const auto& [name, record] : extras) add(name, record);

  file.size = builder->size();
  file.frame_range = [builder](size_t number, const Range& range) {
    return std::vector{builder->header(number, range.checksum)};
  };
  file.frame = [builder](const OutputFile& self, const Layout& /*all*/) {
    std::vector<uint32_t> checksums;
    checksums.reserve(self.ranges.size());
    for (const Range& range : self.ranges) checksums.push_back(range.checksum);
    return std::vector{builder->ending(checksums)};
  };
  return file;
}

}  // namespace ckavg::pytorch
