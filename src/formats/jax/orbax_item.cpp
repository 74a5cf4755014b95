#include "formats/jax/orbax_item.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::jax {
namespace {

OrbaxItem::Leaf read_leaf(const std::string& label, const Json& fields) {
  OrbaxItem::Leaf leaf{.label = label};
  const Json& keys = at_path(fields, "key_metadata");
  const std::optional<std::string> type = text_at(fields, "value_metadata/value_type");
  if (!keys.is_array() || !type)
    fail(ErrorKind::corrupt, "its leaf {} is not described", quote(label));
  limits::kTreeDepth.check(keys.size());
  for (const Json& key : keys)
    leaf.keys.push_back(text_at(key, "key").value_or(to_text(at_path(key, "key"))));
  leaf.is_array = at_path(fields, "value_metadata/skip_deserialize") != true && *type != "string";
  return leaf;
}

}  // namespace

OrbaxItem::OrbaxItem(std::filesystem::path folder) : folder_(std::move(folder)) {
  if (is_file(folder_ / "checkpoint") || !is_file(folder_ / kTreeFile)) {
    fail(ErrorKind::unsupported,
         "it is in Orbax's older layout, with a msgpack file called 'checkpoint' or with no {}. "
         "Restore it with Orbax and save it again",
         kTreeFile);
  }
  tree_file_ = open_input(folder_ / kTreeFile);
  const Json fields = parse_json(whole_record(tree_file_)->read());
  const Json& tree = at_path(fields, "tree_metadata");
  if (!tree.is_object()) fail(ErrorKind::corrupt, "its {} has no tree", kTreeFile);
  limits::kTensors.check(tree.size());
  for (const auto& [label, leaf] : tree.items()) leaves_.push_back(read_leaf(label, leaf));
  is_zarr_3_ = at_path(fields, "use_zarr3") == true;
  stores_every_chunk_ = at_path(fields, "store_array_data_equal_to_fill_value") == true;
  const Json& use_ocdbt = at_path(fields, "use_ocdbt");
  is_ocdbt_ = use_ocdbt.is_boolean() ? use_ocdbt == true : is_file(folder_ / ocdbt::kManifestFile);
}

void OrbaxItem::open_arrays(const std::vector<bool>& is_wanted, Allowance& chunks) {
  std::set<std::string> names;
  for (size_t i = 0; i < leaves_.size(); ++i) {
    if (!leaves_[i].is_array || !is_wanted[i]) continue;
    if (!store_) store_.emplace(folder_, is_ocdbt_);
    const std::string name = join(leaves_[i].keys, ".");
    if (!names.insert(name).second)
      fail(ErrorKind::corrupt, "two of its arrays have the name {}", quote(name));
    chunks.spend(
        leaves_[i].array.emplace(*store_, name, is_zarr_3_, stores_every_chunk_).chunk_count());
  }
}

std::vector<SourcePtr> OrbaxItem::sources() const {
  std::vector<SourcePtr> sources = {tree_file_};
  if (!store_) return sources;
  for (const auto& [name, source] : store_->files()) sources.push_back(source);
  return sources;
}

std::vector<std::string> OrbaxItem::own_names() const {
  std::vector<std::string> names = {kTreeFile};
  if (!store_) return names;
  if (!is_ocdbt_) {
    for (const auto& [name, source] : store_->files()) names.push_back(name);
    return names;
  }
  std::ranges::copy_if(
      list_folder(folder_), std::back_inserter(names), [](const std::string& name) {
        return is_one_of(name, {ocdbt::kManifestFile, "d"}) || name.starts_with("ocdbt.process_");
      });
  return names;
}

std::vector<OutputFile> OrbaxItem::lay_out(std::span<const ValuePtr> values,
                                           const std::vector<bool>& is_dropped) const {
  std::vector<ArrayContents> arrays;
  for (size_t i = 0; i < leaves_.size(); ++i) {
    const std::optional<ZarrArray>& array = leaves_[i].array;
    if (array && !is_dropped[i])
      arrays.push_back(values[i] ? array->replace(values[i], is_ocdbt_) : array->copy());
  }
  std::vector<OutputFile> files;
  if (store_ && !arrays.empty()) files = store_->lay_out(arrays);
  if (std::ranges::count(is_dropped, true) == 0) {
    files.push_back(OutputFile::copy_of(kTreeFile, tree_file_));
    return files;
  }
  Json fields = parse_json(whole_record(tree_file_)->read());
  for (size_t i = 0; i < leaves_.size(); ++i) {
    if (is_dropped[i]) fields["tree_metadata"].erase(leaves_[i].label);
  }
  files.push_back(OutputFile::of_bytes(kTreeFile, fields.dump()));
  return files;
}

}  // namespace ckavg::jax
