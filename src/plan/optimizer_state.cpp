#include "plan/optimizer_state.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "model/weight_keys.h"
#include "plan/slot_evidence.h"

namespace ckavg {
namespace {

using Indexes = std::vector<size_t>;

// A mapping, a list or a file, and the floating arrays that it holds at any depth.
struct Container {
  std::string key;
  size_t parent = 0;
  bool is_prefix = false;  // The key is only a prefix of some names in a flat mapping.
  Indexes arrays;
  Indexes children;
};

constexpr size_t kMostSlots = 8;

class OptimizerFinder {
 public:
  OptimizerFinder(const Checkpoint& checkpoint, const std::vector<std::string>& model_keys)
      : checkpoint_(checkpoint), entries_(checkpoint.entries), model_keys_(model_keys) {
    containers_.emplace_back();
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (looks_like_weight(entries_[i]) && entries_[i].tensor() != nullptr) add_array(i);
    }
  }

  std::vector<OptimizerState> run() && {
    visit(0);
    return std::move(found_);
  }

 private:
  // Returns a pair for each container that holds the entry, outermost first: the length of the
  // container's key within the entry's name, and whether the container is only a prefix.
  [[nodiscard]] std::vector<std::pair<size_t, bool>> ends_of(const Entry& entry) const {
    constexpr size_t kDeepest = 6;
    constexpr size_t kDeepestPrefix = 2;
    std::vector<std::pair<size_t, bool>> ends;
    for (const Segment& segment : entry.path) {
      if (segment.end > 0 && (ends.empty() || ends.back().first < segment.end))
        ends.emplace_back(segment.end, false);
      if (segment.kind == Segment::Kind::module) return ends;  // A module is one model.
      if (ends.size() == kDeepest) return ends;
    }
    const bool is_flat_file = ends.size() == 1 && entry.is_in_side_file();
    if (!is_flat_file && (!ends.empty() || checkpoint_.knows_its_model())) return ends;
    size_t end = ends.empty() ? 0 : ends.back().first;
    for (size_t depth = 0; depth < kDeepestPrefix; ++depth) {
      end = entry.name.find_first_of("./", end + 1);
      if (end == std::string::npos) break;
      ends.emplace_back(end, true);
    }
    return ends;
  }

  void add_array(size_t index) {
    const Entry& entry = entries_[index];
    containers_.front().arrays.push_back(index);
    by_shape_[entry.tensor()->shape()].push_back(index);
    size_t parent = 0;
    for (const auto& [end, is_prefix] : ends_of(entry)) {
      const std::string_view key = std::string_view(entry.name).substr(0, end);
      const auto [known, is_new] = by_key_.emplace(key, containers_.size());
      if (is_new) {
        containers_[parent].children.push_back(known->second);
        containers_.push_back({.key = std::string(key), .parent = parent, .is_prefix = is_prefix});
      }
      parent = known->second;
      containers_[parent].arrays.push_back(index);
    }
  }

  [[nodiscard]] bool holds_model(size_t number) const {
    return number == 0 || std::ranges::any_of(model_keys_, [&](const std::string& key) {
             return is_within_key(key, containers_[number].key);
           });
  }

  // Returns whether the container may hold a model's layers. Layers repeat as slots do, so in such
  // a container only a second moment is evidence of an optimizer.
  [[nodiscard]] bool may_be_layers(const Container& container) const {
    return container.is_prefix || std::ranges::any_of(model_keys_, [&](const std::string& key) {
             return is_within_key(container.key, key);
           });
  }

  void visit(size_t number) {
    // Where nested containers hold the same arrays, only the innermost is tried. widest_around()
    // then extends a match outwards.
    const bool is_innermost = std::ranges::none_of(containers_[number].children, [&](size_t child) {
      return containers_[child].arrays.size() == containers_[number].arrays.size();
    });
    if (is_innermost && !holds_model(number) && try_by_parameter(number)) return;
    std::map<std::vector<Shape>, Indexes> mirrors;
    for (const size_t child : containers_[number].children) {
      if (containers_[number].children.size() < 2) break;
      std::vector<Shape> shapes;
      for (const size_t i : containers_[child].arrays) shapes.push_back(shape_of(i));
      mirrors[shapes].push_back(child);
    }
    std::set<size_t> taken;
    for (const auto& [shapes, children] : mirrors) taken.merge(try_by_slot(number, children));
    for (const size_t child : containers_[number].children) {
      if (!taken.contains(child)) visit(child);
    }
  }

  [[nodiscard]] const Shape& shape_of(size_t entry) const {
    return entries_[entry].tensor()->shape();
  }

  // Splits the arrays into slots by the last part of their names. Returns no slots unless each
  // parameter has every slot, in one shape.
  [[nodiscard]] std::vector<Indexes> slots_by_parameter(const Container& container) const {
    std::map<std::string_view, Indexes> by_leaf;
    for (const size_t i : container.arrays) {
      const std::string_view name = entries_[i].name;
      const size_t joint = name.find_last_of("./");
      if (joint == std::string_view::npos || joint <= container.key.size()) return {};
      by_leaf[name.substr(joint)].push_back(i);
      if (by_leaf.size() > kMostSlots) return {};
    }
    std::vector<Indexes> slots;
    for (auto& [leaf, slot] : by_leaf) {
      const auto have_one_shape = [&](size_t a, size_t b) { return shape_of(a) == shape_of(b); };
      if (!slots.empty() && !std::ranges::equal(slot, slots.front(), have_one_shape)) return {};
      slots.push_back(std::move(slot));
    }
    return slots;
  }

  // Compares a slot with the arrays of the same shapes that are not in `excluded`. Returns nullopt
  // if some shape in the slot occurs only within `excluded`.
  [[nodiscard]] std::optional<SlotEvidence> examine(const Indexes& slot,
                                                    const Indexes& excluded) const {
    const auto is_outside = [&](size_t i) { return !std::ranges::binary_search(excluded, i); };
    std::map<Shape, Indexes> outside;
    for (const size_t i : slot) {
      const auto [others, is_new] = outside.try_emplace(shape_of(i));
      if (!is_new) continue;
      std::ranges::copy_if(by_shape_.at(shape_of(i)), std::back_inserter(others->second),
                           is_outside);
      if (others->second.empty()) return std::nullopt;
    }
    return examine_slot(entries_, slot, outside);
  }

  bool try_by_parameter(size_t number) {
    const Container& container = containers_[number];
    const std::vector<Indexes> slots = slots_by_parameter(container);
    if (slots.empty() || slots.front().size() < 2) return false;
    if (slots.size() == 1 && may_be_layers(container)) return false;
    std::vector<SlotEvidence> moments;
    Indexes copies;
    for (const Indexes& slot : slots) {
      const std::optional<SlotEvidence> evidence = examine(slot, container.arrays);
      if (!evidence) return false;
      if (evidence->is_copy) {
        copies.insert(copies.end(), slot.begin(), slot.end());
      } else {
        moments.push_back(*evidence);
      }
    }
    if (moments.size() < std::min<size_t>(slots.size(), 2)) return false;
    const bool has_second_moment = std::ranges::any_of(moments, &SlotEvidence::is_second_moment);
    const bool are_small = std::ranges::all_of(moments, &SlotEvidence::is_small);
    // A slot has the same last name for matrices and vectors. A model never names a weight and its
    // bias alike.
    const bool mixes_ranks =
        std::ranges::any_of(slots.front(), [&](size_t i) { return shape_of(i).size() == 1; });
    const bool is_plain = slots.size() == 1
                              ? mixes_ranks && are_small && !is_named_as_layers(slots.front())
                              : (mixes_ranks || are_small) && !may_be_layers(container);
    if (!is_plain && !(has_second_moment && (slots.size() > 1 || mixes_ranks))) return false;
    add_state(widest_around(number), copies);
    return true;
  }

  // Returns whether the slot's last name is one that layers use. Without biases, linear and norm
  // layers each have a single tensor of the same name, and so resemble a slot.
  [[nodiscard]] bool is_named_as_layers(const Indexes& slot) const {
    const std::string& name = entries_[slot.front()].name;
    return is_one_of(name.substr(name.find_last_of("./") + 1), {"weight", "w", "kernel"});
  }

  // Records and returns the `children` that are an optimizer's slots. All of `children` hold arrays
  // of the same shapes.
  std::set<size_t> try_by_slot(size_t number, const Indexes& children) {
    if (children.size() < 2 || children.size() > kMostSlots) return {};
    const bool is_beside_weights = holds_model(number) || may_be_layers(containers_[children[0]]);
    std::set<size_t> sure;
    std::set<size_t> likely;
    bool has_second_moment = false;
    for (const size_t child : children) {
      // Where no key says which set is the model, scripts save the model first.
      if (holds_model(child) || (number == 0 && model_keys_.empty() && child == children.front()))
        continue;
      const Indexes& slot = containers_[child].arrays;
      const std::optional<SlotEvidence> evidence = examine(slot, slot);
      if (!evidence || evidence->is_copy) continue;
      has_second_moment = has_second_moment || evidence->is_second_moment;
      (evidence->is_second_moment || evidence->is_small ? sure : likely).insert(child);
    }
    // The first moments may be as large as weights. Such a slot still counts if it shares a
    // container with only the second moments, and the weights are elsewhere.
    if (!is_beside_weights && children.size() == 2 && likely.size() == 1 &&
        examine(containers_[*likely.begin()].arrays, containers_[number].arrays)) {
      sure.merge(likely);
    }
    if (!has_second_moment || sure.size() < 2) return {};
    const size_t arrays = sure.size() * containers_[children.front()].arrays.size();
    if (!holds_model(number) && arrays == containers_[number].arrays.size()) {
      add_state(widest_around(number), {});
    } else {
      for (const size_t child : sure) add_state(child, {});
    }
    return sure;
  }

  // Returns the outermost container that belongs to the same optimizer. An optimizer keeps its
  // settings beside its slots, as in {"state": ..., "hypers": ...}. So the container around the
  // slots is the optimizer's too, unless that container also holds the run's state, such as the
  // epoch or the config.
  [[nodiscard]] size_t widest_around(size_t number) const {
    const size_t parent = containers_[number].parent;
    if (holds_model(parent) || containers_[parent].arrays != containers_[number].arrays)
      return number;
    std::string path = containers_[parent].key;
    std::ranges::replace(path, '.', '/');
    const Json around =
        checkpoint_.metadata.state ? at_path(*checkpoint_.metadata.state, path) : Json();
    for (const auto& [key, value] : around.items()) {
      for (const char* word : {"epoch", "config", "cfg", "args"}) {
        if (contains(lowercase(key), word)) return number;
      }
    }
    return widest_around(parent);
  }

  void add_state(size_t number, Indexes copies) {
    std::ranges::sort(copies);
    OptimizerState state{.key = containers_[number].key};
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (entries_[i].role == Role::weight && is_within_key(entries_[i].name, state.key) &&
          !std::ranges::binary_search(copies, i)) {
        state.entries.push_back(i);
      }
    }
    found_.push_back(std::move(state));
  }

  const Checkpoint& checkpoint_;
  const std::vector<Entry>& entries_;
  const std::vector<std::string>& model_keys_;
  std::vector<Container> containers_;  // The first is the checkpoint itself.
  std::unordered_map<std::string_view, size_t> by_key_;
  std::map<Shape, Indexes> by_shape_;
  std::vector<OptimizerState> found_;
};

}  // namespace

std::vector<OptimizerState> find_optimizer_states(const Checkpoint& checkpoint,
                                                  const std::vector<std::string>& model_keys) {
  return OptimizerFinder(checkpoint, model_keys).run();
}

}  // namespace ckavg
