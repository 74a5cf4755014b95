// A step's folder, such as run/100:
//
//   _CHECKPOINT_METADATA, commit_success.txt
//   metrics/metrics       the scores, as JSON, if the manager has a best_fn
//   default/              an item that holds arrays (orbax_item.h). There may be several
//   assets/, iter/        any other items, which are copied
//
// A bare Checkpointer puts the files of one item directly into the folder. The tensors' names start
// with their item's name only if there are several items of arrays.

#include <nlohmann/json.hpp>

#include <algorithm>
#include <deque>

#include "base/fail.h"
#include "base/text.h"
#include "formats/jax/drivers.h"
#include "formats/jax/orbax_item.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/files.h"

namespace ckavg::jax {
namespace {

namespace fs = std::filesystem;

constexpr Format kOrbaxFormat = {.name = "orbax", .keeps_integers = true};

bool is_item_of_arrays(const fs::path& folder) {
  return is_file(folder / kTreeFile) || is_file(folder / ocdbt::kManifestFile) ||
         is_file(folder / "checkpoint");
}

// Returns the items' names. A folder that is itself an item has one item, with an empty name.
std::vector<std::string> find_items(const fs::path& folder) {
  if (is_item_of_arrays(folder)) return {""};
  std::vector<std::string> names = list_folder(folder);
  for (const std::string& name : names) {
    if (contains(name, ".orbax-checkpoint-tmp"))
      fail(ErrorKind::corrupt, "its save did not finish, as it still holds {}", quote(name));
  }
  // An item of arrays that has lost its metadata would otherwise be copied, and not averaged.
  const Json handlers = at_path(read_json_if_sound(folder / kStepFile), "item_handlers");
  for (const auto& [name, handler] : handlers.items()) {
    const std::string text = lowercase(to_text(handler));
    const bool holds_arrays = contains(text, "pytree") || contains(text, "standard");
    if (handlers.is_object() && holds_arrays && std::ranges::count(names, name) > 0 &&
        !is_item_of_arrays(folder / name))
      fail(ErrorKind::corrupt, "its item {} has no {}. Did its save finish?", quote(name),
           kTreeFile);
  }
  std::erase_if(names, [&](const std::string& name) {
    return !is_folder(folder / name) || !is_item_of_arrays(folder / name);
  });
  if (names.empty())
    fail(ErrorKind::corrupt, "it has no item that holds arrays. Did its save finish?");
  return names;
}

Metadata read_step_metadata(const fs::path& folder, std::optional<int64_t> step = std::nullopt) {
  const Json state = {{"metrics", read_json_if_sound(folder / "metrics/metrics")},
                      {"step", or_null<int64_t, Json>(step)}};
  return {std::make_shared<const Json>(state), read_folder_provenance(folder), kOrbaxFormat.name};
}

// A step's name ends in its number, which is what Orbax goes by.
bool is_named_by_step(const fs::path& folder) {
  return parse_integer(split(base_name(folder), '_').back()).has_value();
}

std::optional<int64_t> stored_step(std::span<const Entry> entries) {
  for (const Entry& entry : entries) {
    const Tensor* tensor = entry.tensor();
    const std::string name = '.' + entry.name;
    if (tensor == nullptr || !tensor->shape().empty() ||
        family_of(tensor->dtype()) != Family::integer ||
        !(name.ends_with(".step") || name.ends_with(".step.value")))
      continue;
    const Record& record = *tensor->first_piece().record;
    std::string bytes = record.source->read(record.offset, size_of(tensor->dtype()));
    bytes.resize(sizeof(int64_t));
    return ByteReader(bytes, "the step").read<int64_t>();
  }
  return std::nullopt;
}

class OrbaxFolder final : public TreeCheckpoint {
 public:
  OrbaxFolder(const fs::path& folder, Scope scope) : TreeCheckpoint(folder, kOrbaxFormat) {
    std::vector<KeyPath> leaves;
    const std::vector<std::string> names = find_items(folder);
    for (const std::string& name : names) {
      const fs::path own = name.empty() ? folder : folder / name;
      items_.push_back(
          {name, in_file(own.native(), [&] { return OrbaxItem(own); }), leaves.size()});
      for (const OrbaxItem::Leaf& leaf : items_.back().tree.leaves()) {
        KeyPath& keys = leaves.emplace_back(leaf.keys);
        if (names.size() > 1 || keys.empty()) keys.insert(keys.begin(), name);
      }
    }
    places_ = place_leaves(leaves);
    entry_of_leaf_.resize(leaves.size());
    Allowance chunks(limits::kTensors);
    std::vector<std::string> used;
    for (Item& item : items_) {
      in_file(item.tree.folder().native(), [&] { add_entries(item, scope, chunks); });
      for (const std::string& name : item.tree.own_names())
        used.push_back(fs::path(item.name) / name);
      for (const SourcePtr& source : item.tree.sources()) {
        source->check_in_place();
        files.emplace_back(source->label());
      }
    }
    metadata =
        read_step_metadata(folder, is_named_by_step(folder) ? std::nullopt : stored_step(entries));
    if (scope != Scope::whole) return;
    side_files_ = find_side_files(folder, used);
    for (const std::string& name : side_files_.copied) files.push_back(folder / name);
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout{.diagnostics = side_files_.diagnostics()};
    std::vector<std::string> dropped_items;
    for (const Item& item : items_) {
      if (!lay_out_item(item, changes, layout)) dropped_items.push_back(item.name);
    }
    for (const std::string& name : side_files_.copied) {
      if (std::ranges::count(dropped_items, split(name, '/').front()) > 0) continue;
      layout.files.push_back(name == kStepFile ? step_file_without(dropped_items)
                                               : copy_side_file(path, name));
      if (!open_side_weights(path, name, layout.diagnostics)) continue;
      layout.diagnostics.add(Code::weights_not_averaged,
                             "{} holds weights, and is the donor's, unchanged. Average that file "
                             "of each input separately",
                             quote(name));
    }
    // Without this file, Orbax would take an output in a bucket for unfinished, and might delete
    // it.
    if (std::ranges::count(side_files_.copied, kCommitFile) == 0)
      layout.files.push_back(OutputFile::of_bytes(kCommitFile, "This checkpoint is complete.\n"));
    return layout;
  }

 private:
  struct Item {
    std::string name;
    OrbaxItem tree;
    size_t first_leaf;  // Its index among the leaves of all the items.
  };

  void add_entries(Item& item, Scope scope, Allowance& chunks) {
    const std::vector<OrbaxItem::Leaf>& leaves = item.tree.leaves();
    std::vector<bool> is_wanted;
    for (const LeafPlace& place : std::span(places_).subspan(item.first_leaf, leaves.size()))
      is_wanted.push_back(scope == Scope::whole || place.role != Role::optimizer);
    item.tree.open_arrays(is_wanted, chunks);
    std::vector<Span> indexes;
    for (const OrbaxItem::Leaf& leaf : leaves) {
      if (leaf.array) leaf.array->add_index_spans(indexes);
    }
    const Fetch fetch(std::move(indexes));
    for (size_t i = item.first_leaf; const OrbaxItem::Leaf& leaf : leaves) {
      if (leaf.array) {
        entry_of_leaf_[i] = entries.size();
        entries.push_back(entry_at(places_[i], leaf.array->describe(decoded_)));
      }
      ++i;
    }
  }

  // Returns false if the whole item is left out, as one that holds only the optimizer may be.
  bool lay_out_item(const Item& item, const Changes& changes, Layout& layout) const {
    std::vector<ValuePtr> values;
    std::vector<bool> is_dropped;
    for (size_t i = item.first_leaf; values.size() < item.tree.leaves().size(); ++i) {
      const std::optional<size_t> entry = entry_of_leaf_[i];
      values.push_back(entry ? changes.values[*entry] : nullptr);
      is_dropped.push_back(changes.drop_optimizer &&
                           (places_[i].optimizer_depth > 0 || changes.drops(places_[i].name)));
    }
    if (!is_dropped.empty() && std::ranges::count(is_dropped, false) == 0 && !item.name.empty())
      return false;
    for (OutputFile& file : item.tree.lay_out(values, is_dropped)) {
      file.name = fs::path(item.name) / file.name;
      layout.files.push_back(std::move(file));
    }
    return true;
  }

  [[nodiscard]] OutputFile step_file_without(const std::vector<std::string>& items) const {
    Json fields = items.empty() ? Json() : read_json_if_sound(path / kStepFile);
    if (!at_path(fields, "item_handlers").is_object()) return copy_side_file(path, kStepFile);
    for (const std::string& name : items) fields["item_handlers"].erase(name);
    return OutputFile::of_bytes(kStepFile, fields.dump());
  }

  std::deque<Item> items_;
  std::vector<LeafPlace> places_;  // One for each leaf of each item.
  std::vector<std::optional<size_t>> entry_of_leaf_;
  DecodedSources decoded_;
  SideFiles side_files_;
};

bool recognises_orbax(const Probe& probe) {
  const bool is_item = probe.has(kTreeFile) && is_file(probe.path / kTreeFile);
  return probe.has(kStepFile) || probe.has(ocdbt::kManifestFile) || is_item;
}

CheckpointPtr open_orbax(const Probe& probe, Scope scope) {
  return in_file(probe.path.native(),
                 [&] { return std::make_shared<OrbaxFolder>(probe.path, scope); });
}

Metadata read_orbax_metadata(const Probe& probe) {
  return is_named_by_step(probe.path) ? read_step_metadata(probe.path)
                                      : open_orbax(probe, Scope::weights)->metadata;
}

}  // namespace

const Driver kOrbax = {
    .recognises = recognises_orbax, .open = open_orbax, .read_metadata = read_orbax_metadata};

}  // namespace ckavg::jax
