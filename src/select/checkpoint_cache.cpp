#include "select/checkpoint_cache.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "formats/open.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "os/parallel.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Returns whether two tensors have equal stored checksums and layouts, which identifies a copy
// without reading the data.
bool have_same_checksums(const Tensor& a, const Tensor& b) {
  const auto are_same = [](const Piece& x, const Piece& y) {
    return x.record->crc != Crc::none && x.record->crc == y.record->crc &&
           x.record->checksum == y.record->checksum && x.record->size == y.record->size &&
           x.offset == y.offset && x.strides == y.strides && x.box == y.box;
  };
  return a.dtype() == b.dtype() && std::ranges::equal(a.pieces(), b.pieces(), are_same);
}

// Compares each tensor of `a` with the tensor of `b` that is named `prefix` plus the same name.
// Unless `is_one_set`, distances are measured separately for the set of tensors under each key.
Likeness compare_under(const EntriesByName& a, const EntriesByName& b, const std::string& prefix,
                       bool is_one_set) {
  const bool has_matrix = std::ranges::any_of(a, [](const auto& item) {
    return item.second->tensor() != nullptr && item.second->tensor()->shape().size() > 1;
  });
  std::map<std::string, std::vector<Counterparts>> pairs;  // Indexed by the set's key.
  bool are_same = true;
  for (const auto& [name, entry] : a) {
    const auto other = b.find(prefix + name);
    if (other == b.end()) return Likeness::other_model;
    const Tensor* x = entry->tensor();
    const Tensor* y = other->second->tensor();
    const bool are_plain = x != nullptr && y != nullptr;
    // A vector stored beside the model may be a log, whose length grows during training.
    if (are_plain && has_matrix && x->shape().size() == 1 && y->shape().size() == 1 &&
        x->shape() != y->shape()) {
      are_same = false;
      continue;
    }
    if (are_plain && (x->shape() != y->shape() || family_of(x->dtype()) != family_of(y->dtype()))) {
      return Likeness::other_model;
    }
    if (are_plain) pairs[is_one_set ? "" : entry->key()].push_back({x, y});
    are_same = are_same && ((are_plain && have_same_checksums(*x, *y)) ||
                            same_contents(*entry, *other->second));
  }
  if (are_same) return Likeness::same;
  // A single set that has changed little shows that the checkpoints are related. The other sets may
  // be an optimizer's moments, which change a lot.
  constexpr size_t kMostSets = 200;
  bool is_any_unrelated = false;
  for (const auto& [key, tensors] : pairs | std::views::take(kMostSets)) {
    const InputDistance measured = measure_distances(tensors, 2, 0, true).back();
    if (!measured.is_unrelated && measured.cosine < 1) return Likeness::related;
    is_any_unrelated = is_any_unrelated || measured.is_unrelated;
  }
  return is_any_unrelated ? Likeness::unrelated : Likeness::related;
}

// Returns whether the checkpoints differ in a weight matrix outside the model. What looks like the
// model may be a frozen backbone or teacher, while another set is trained. Returns false for a
// known framework, whose model is always the trained set.
bool differ_beside_model(const Checkpoint& a, const Checkpoint& b) {
  if (recognise(a.path, a.metadata).is_known()) return false;
  std::vector<bool> is_model(a.entries.size());
  for (const Weights::Item& item : find_evident_model(a).items) is_model[item.entry] = true;
  std::unordered_map<std::string_view, const Tensor*> others;
  for (const Entry& entry : b.entries) others.emplace(entry.name, entry.tensor());
  for (size_t i = 0; i < a.entries.size(); ++i) {
    const Entry& entry = a.entries[i];
    const Tensor* own = entry.tensor();
    const Tensor* other = others[entry.name];
    if (is_model[i] || !looks_like_weight(entry) || own == nullptr || other == nullptr ||
        own->shape().size() < 2 || is_bookkeeping(entry, unknown_framework())) {
      continue;
    }
    if (!have_same_checksums(*own, *other) && !same_contents(*own, *other)) return true;
  }
  return false;
}

// Compares two checkpoints' weights, allowing for two differences. One checkpoint's names may have
// a wrapper's prefix. And if no key identifies the model, all sets of tensors are compared, but a
// final export may hold only one of those sets.
Likeness compare_weights(const Checkpoint& first, const Checkpoint& second) {
  EntriesByName a = weights_by_name(first);
  EntriesByName b = weights_by_name(second);
  if (a.empty() || b.empty()) return Likeness::other_model;
  const auto extent = [](const EntriesByName& all) {
    return std::pair(all.size(), all.begin()->first.size());
  };
  const bool is_swapped = extent(a) > extent(b);
  if (is_swapped) std::swap(a, b);
  const bool is_one_set = !find_evident_model(is_swapped ? first : second).items.empty();
  if (a.size() != b.size() && is_one_set) return Likeness::other_model;
  constexpr size_t kMostPrefixes = 8;
  const std::string& name = a.begin()->first;
  Likeness closest = compare_under(a, b, "", is_one_set);
  size_t tried = 0;
  for (const auto& [other, entry] : b) {
    if (closest == Likeness::same || !other.ends_with('.' + name) || ++tried > kMostPrefixes)
      continue;
    closest = std::min(
        closest, compare_under(a, b, other.substr(0, other.size() - name.size()), is_one_set));
  }
  return closest == Likeness::same && differ_beside_model(first, second) ? Likeness::related
                                                                         : closest;
}

// Adds the scores in a checkpoint's name to `facts`, except for those that repeat a stored metric.
// A score in a name is rounded, and its label may be shortened: "acc" for a stored "val_acc".
void add_named_scores(const Name& name, Facts& facts) {
  for (const auto& [metric, value] : name.metrics) {
    const auto is_stored = [&](const auto& stored) {
      return stored.first.ends_with('_' + metric) &&
             std::abs(stored.second - value) <= 0.05 * std::abs(value);
    };
    if (std::ranges::none_of(facts.metrics, is_stored)) facts.metrics.emplace(metric, value);
  }
}

}  // namespace

void CheckpointCache::open(Member& member) {
  if (member.is_open()) return;
  try {
    std::optional<Facts>& facts = seen_[member.path].facts;
    if (!facts) facts = read_facts(member.path, read_metadata(member.path));
    member.facts = *facts;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    member.problem = error;
  }
  // A number that the name labels as a step or an epoch is better evidence than a counter stored
  // under an unusual key.
  if (!member.name.step && !member.name.epoch) member.counter = member.facts.counter;
  add_named_scores(member.name, member.facts);
}

void CheckpointCache::open_all(std::span<Member> members) {
  // Opening a remote checkpoint takes several sequential requests, so open many in parallel.
  if (!members.empty() && store_of(members.front().path).is_remote()) {
    std::vector<std::optional<Facts>*> known;
    for (const Member& member : members) known.push_back(&seen_[member.path].facts);
    std::vector<std::optional<Facts>> found(members.size());
    parallel_for(members.size(), thread_count(kOpenedAtOnce), [&](uint64_t i, unsigned /*thread*/) {
      if (members[i].is_open() || *known[i]) return;
      try {
        found[i] = read_facts(members[i].path, read_metadata(members[i].path));
      } catch (const Error& error) {
        // Any other error recurs in the loop below, which records it in `Member::problem`.
        if (is_no_fault_of_the_file(error)) throw;
      }
    });
    for (size_t i = 0; i < members.size(); ++i) {
      if (found[i]) *known[i] = std::move(found[i]);
    }
  }
  for (Member& member : members) open(member);
}

bool CheckpointCache::holds_weights(const Member& member) {
  try {
    std::optional<bool>& holds = seen_[member.path].holds_weights;
    if (!holds) {
      const CheckpointPtr checkpoint = open_checkpoint(member.path, Scope::weights);
      holds = std::ranges::any_of(checkpoint->entries, [](const Entry& entry) {
        const bool is_floating = entry.tensor() == nullptr ||
                                 family_of(component_of(entry.tensor()->dtype())) == Family::real;
        return entry.role == Role::weight && is_floating &&
               !is_bookkeeping(entry, unknown_framework());
      });
    }
    return *holds;
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    if (error.kind() == ErrorKind::corrupt) seen_[member.path].damage = error;
    return false;
  }
}

std::optional<Error> CheckpointCache::damage_of(const Member& member) {
  return holds_weights(member) ? std::nullopt : seen_[member.path].damage;
}

Likeness CheckpointCache::compare(const Member& a, const Member& b) {
  const auto known = seen_[a.path].likeness.find(b.path);
  if (known != seen_[a.path].likeness.end()) return known->second;
  try {
    const Likeness likeness = same_file(a.path, b.path)
                                  ? Likeness::same
                                  : compare_weights(*open_checkpoint(a.path, Scope::weights),
                                                    *open_checkpoint(b.path, Scope::weights));
    return seen_[a.path].likeness[b.path] = seen_[b.path].likeness[a.path] = likeness;
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return Likeness::related;
  }
}

void CheckpointCache::forget(const std::filesystem::path& path) {
  const auto seen = seen_.extract(path);
  if (!seen) return;
  for (const auto& [other, likeness] : seen.mapped().likeness) seen_[other].likeness.erase(path);
}

}  // namespace ckavg
