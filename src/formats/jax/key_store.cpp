#include "formats/jax/key_store.h"

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::jax {
namespace {

// Data files of this size can be shared out among the machines of --part.
constexpr uint64_t kDataFileBytes = uint64_t{256} << 20U;

class DerivedSource final : public Source {
 public:
  DerivedSource(std::string label, std::string bytes, Version version)
      : Source(std::move(label), bytes.size(), std::move(version)), bytes_(std::move(bytes)) {}

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    bytes_.copy(out.data(), out.size(), offset);
  }

  std::string bytes_;
};

void append(OutputFile& file, const KeyedContent& value) {
  file.ranges.push_back({file.size, value.content});
  file.size = checked_add(file.size, size_of(value.content));
  if (value.padding == 0) return;
  const Shape shape = {value.padding};
  file.ranges.push_back({file.size, Elements::whole(Value::zeros(value.key, DType::uint8, shape))});
  file.size = checked_add(file.size, value.padding);
}

std::vector<OutputFile> lay_out_database(const std::vector<ArrayContents>& arrays) {
  std::vector<OutputFile> files;
  std::shared_ptr<const std::string> file_name;  // Null if the next value starts a new file.
  ocdbt::Table table;
  for (const ArrayContents& array : arrays) {
    // The engine writes two files at a time. If one array were in both, the engine would read an
    // input's compressed chunk at two places in turn.
    if (!files.empty() && files.back().size >= kDataFileBytes) file_name = nullptr;
    for (const KeyedContent& value : array) {
      const uint64_t size = size_of(value.content) + value.padding;
      const auto* record = std::get_if<RecordPtr>(&value.content);
      if (record != nullptr && size <= ocdbt::kLargestInline) {
        table[value.key] = {.size = size, .bytes = (*record)->read()};
        continue;
      }
      if (!file_name) {
        file_name = std::make_shared<const std::string>(fmt::format("d/data-{}", files.size()));
        files.push_back({.name = *file_name});
      }
      table[value.key] = {file_name, files.back().size, size};
      append(files.back(), value);
    }
  }
  const std::string leaf_file = "d/index";
  ocdbt::WrittenTree tree = ocdbt::write(table, leaf_file);
  files.push_back(OutputFile::of_bytes(leaf_file, std::move(tree.leaf)));
  files.push_back(OutputFile::of_bytes(ocdbt::kManifestFile, std::move(tree.manifest)));
  return files;
}

}  // namespace

SourcePtr source_derived_from(const Source& origin, std::string label, std::string bytes) {
  Version version = origin.version();
  version.hash.clear();  // Two checkpoints with different weights can have equal manifests.
  return std::make_shared<DerivedSource>(std::move(label), std::move(bytes), std::move(version));
}

KeyStore::KeyStore(std::filesystem::path folder, bool is_ocdbt) : folder_(std::move(folder)) {
  if (!is_ocdbt) return;
  const std::string manifest = whole_record(open(ocdbt::kManifestFile))->read();
  table_ = ocdbt::read(manifest, [&](const ocdbt::StoredValue& node) {
    return open(*node.file)->read(node.offset, node.size);
  });
}

const SourcePtr& KeyStore::open(const std::string& name) {
  if (const auto known = files_.find(name); known != files_.end()) return known->second;
  if (!is_file(folder_ / name))
    fail(ErrorKind::corrupt, "it lacks the file {}. Was its save or download cut short?",
         quote(name));
  return files_.emplace(name, open_input(folder_ / name)).first->second;
}

RecordPtr KeyStore::find(const std::string& key) {
  if (!table_) {
    ocdbt::check_stays_inside(key);
    return is_file(folder_ / key) ? whole_record(open(key)) : nullptr;
  }
  const auto found = table_->find(key);
  if (found == table_->end()) return nullptr;
  const auto& [file, offset, size, bytes] = found->second;
  const SourcePtr source =
      file ? open(*file) : source_derived_from(*open(ocdbt::kManifestFile), folder_, bytes);
  source->check_range(offset, size);
  return std::make_shared<Record>(Record{source, key, offset, size});
}

std::vector<OutputFile> KeyStore::lay_out(const std::vector<ArrayContents>& arrays) const {
  if (table_) return lay_out_database(arrays);
  std::vector<OutputFile> files;
  for (const ArrayContents& array : arrays) {
    for (const KeyedContent& value : array)
      append(files.emplace_back(OutputFile{.name = value.key}), value);
  }
  return files;
}

}  // namespace ckavg::jax
