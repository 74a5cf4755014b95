#include "formats/filetree/tree.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <tuple>

#include "base/pattern.h"
#include "base/text.h"
#include "formats/side_files.h"
#include "model/weight_keys.h"

namespace ckavg::tree {
namespace {

const Pattern& step_in_name() {
  static const Pattern step(
      R"((?i)(?<![a-z\d])\d+|(?<=\D)\d{2,}|(?<=epoch|step|iter|ckpt|checkpoint|model|ep)\d+)");
  return step;
}

// Returns whether exactly one mapping in the part holds both matrices and vectors, as a state dict
// does. An optimizer has its matrices in several mappings or in lists, and masks have no vectors.
bool is_one_state_dict(const Part& part) {
  std::set<std::string> with_matrices;
  std::set<std::string> with_vectors;
  for (const Entry& entry : part.checkpoint->entries) {
    if (!looks_like_weight(entry) || entry.tensor() == nullptr) continue;
    if (!entry.path.empty() && entry.path.back().kind == Segment::Kind::list) return false;
    (entry.tensor()->shape().size() > 1 ? with_matrices : with_vectors).insert(entry.key());
  }
  std::erase_if(with_matrices, [&](const std::string& key) { return !with_vectors.contains(key); });
  return with_matrices.size() == 1;
}

// Returns a sort key, and the part with the greatest key becomes the main part. The key favours a
// large part whose name says "model" and does not suggest a copy, such as "ema". Every part is
// averaged, so the choice matters mostly for a weights-only output.
auto main_part_sort_key(const Part& part, uint64_t most_bytes, uint64_t own_bytes) {
  static const Pattern copy(
      R"((^|[^a-z])(ema|swa|target|teacher|disc\w*|critic|opt\w*)([^a-z]|$))");
  const std::string name = lowercase(part.name);
  return std::tuple(part.has_weights(), !copy.occurs_in(name), contains(name, "model"),
                    is_one_state_dict(part), 4 * own_bytes > most_bytes);
}

uint64_t bytes_of_weights(const Part& part) {
  uint64_t bytes = 0;
  for (const Entry& entry : part.checkpoint->entries)
    bytes += looks_like_weight(entry) ? entry.bytes() : 0;
  return bytes;
}

// Returns the main part's state, with each other part's state nested under that part's name. Any of
// the parts may hold the step.
std::shared_ptr<const Json> state_of_all(const std::vector<Part>& parts) {
  Json all = Json::object();
  for (const Part& part : parts) {
    const std::shared_ptr<const Json>& own = part.checkpoint->metadata.state;
    if (!own || !own->is_object()) continue;
    if (&part == &parts.front()) {
      all = *own;
    } else {
      all[step_in_name().replace(part.name, "N")] = *own;
    }
  }
  return std::make_shared<const Json>(std::move(all));
}

}  // namespace

bool has_step_in_name(std::string_view name) { return step_in_name().occurs_in(name); }

bool Part::has_weights() const {
  return !is_optimizer_file(name) && std::ranges::any_of(checkpoint->entries, looks_like_weight);
}

bool Part::is_optimizer() const {
  const std::vector<Entry>& entries = checkpoint->entries;
  return is_optimizer_file(name) ||
         (!entries.empty() &&
          std::ranges::count(entries, Role::optimizer, &Entry::role) == std::ssize(entries));
}

Tree::Tree(const std::filesystem::path& location, const Format& kind, std::vector<Part> parts)
    : Checkpoint(location, kind), parts_(std::move(parts)) {
  const uint64_t most = bytes_of_weights(std::ranges::max(parts_, {}, bytes_of_weights));
  const auto first = std::ranges::max_element(parts_, {}, [&](const Part& part) {
    return main_part_sort_key(part, most, bytes_of_weights(part));
  });
  std::rotate(parts_.begin(), first, first + 1);

  // A part's name may contain the checkpoint's step. Replace the step with "N", so that the part
  // matches its counterparts in the other inputs.
  std::vector<std::string> stepless;
  for (const Part& part : parts_) stepless.push_back(step_in_name().replace(part.name, "N"));
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Part& part = parts_[i];
    const bool is_unique = std::ranges::count(stepless, stepless[i]) == 1;
    const std::string& key = keys_.emplace_back(i == 0 ? "" : is_unique ? stepless[i] : part.name);
    const bool is_optimizer = part.is_optimizer();
    for (Entry entry : part.checkpoint->entries) {
      if (i > 0) {
        entry.name = entry.name.empty() ? key : key + '.' + entry.name;
        entry.path = inside({Segment::Kind::part, key.size()}, entry.path);
      }
      if (is_optimizer) entry.role = Role::optimizer;
      entries.push_back(std::move(entry));
    }
    diagnostics.add(part.checkpoint->diagnostics);
  }
  side_files = main().side_files;
  has_whole_tensors = main().has_whole_tensors;
  metadata = {.state = state_of_all(parts_), .format = kind.name};
}

// The main part's entries come first, so their indexes are the same in the part and in the tree.
Weights Tree::weights(const std::vector<std::string>& keys) const {
  return keys.empty() ? main().weights(keys) : Checkpoint::weights(keys);
}

Layout Tree::lay_out_parts(const Changes& changes) const {
  Layout layout;
  std::span<const ValuePtr> values = changes.values;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Part& part = parts_[i];
    Changes own = changes;
    own.values = values.first(part.checkpoint->entries.size());
    values = values.subspan(own.values.size());
    own.optimizer_keys = keys_within(changes.optimizer_keys, keys_[i]);
    if (i > 0) {
      if (changes.drops(keys_[i]) || (changes.drop_optimizer && part.is_optimizer())) continue;
      own.keys = {};
    }
    Layout written = part.checkpoint->lay_out(own);
    for (OutputFile& file : written.files) {
      file.name = file.name.empty() ? part.name : part.name + '/' + file.name;
      layout.files.push_back(std::move(file));
    }
    layout.diagnostics.add(written.diagnostics);
  }
  return layout;
}

}  // namespace ckavg::tree
