#include "select/examiner.h"

#include <algorithm>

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

// A copy of a checksummed file is known by its checksums, without reading it.
bool have_same_checksums(const Tensor& a, const Tensor& b) {
  const auto are_same = [](const Piece& x, const Piece& y) {
    return x.record->crc != Crc::none && x.record->crc == y.record->crc &&
           x.record->checksum == y.record->checksum && x.record->size == y.record->size &&
           x.offset == y.offset && x.strides == y.strides && x.box == y.box;
  };
  return a.dtype() == b.dtype() && std::ranges::equal(a.pieces(), b.pieces(), are_same);
}

Likeness compare_weights(const Checkpoint& first, const Checkpoint& second) {
  const EntriesByName a = weights_by_name(first);
  const EntriesByName b = weights_by_name(second);
  if (a.empty() || a.size() != b.size()) return Likeness::other_model;
  std::vector<Counterparts> pairs;
  bool are_same = true;
  for (const auto& [name, entry] : a) {
    const auto other = b.find(name);
    if (other == b.end()) return Likeness::other_model;
    const Tensor* x = entry->tensor();
    const Tensor* y = other->second->tensor();
    const bool are_plain = x != nullptr && y != nullptr;
    if (are_plain && (x->shape() != y->shape() || family_of(x->dtype()) != family_of(y->dtype()))) {
      return Likeness::other_model;
    }
    if (are_plain) pairs.push_back({x, y});
    are_same = are_same && ((are_plain && have_same_checksums(*x, *y)) ||
                            same_contents(*entry, *other->second));
  }
  if (are_same) return Likeness::same;
  return measure_distances(pairs, 2, 0).back().is_unrelated ? Likeness::unrelated
                                                            : Likeness::related;
}

// A name's score is rounded, and may be under a shorter name: "acc" for a stored "val_acc".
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

void Examiner::open(Member& member) {
  if (member.is_open()) return;
  try {
    std::optional<Facts>& facts = seen_[member.path].facts;
    if (!facts) facts = read_facts(member.path, read_metadata(member.path));
    member.facts = *facts;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    member.problem = error;
  }
  add_named_scores(member.name, member.facts);
}

void Examiner::open_all(std::span<Member> members) {
  // Each takes several requests, one after another, so on a server many are opened at once.
  if (!members.empty() && store_of(members.front().path).is_remote()) {
    std::vector<std::optional<Facts>*> known;
    for (const Member& member : members) known.push_back(&seen_[member.path].facts);
    std::vector<std::optional<Facts>> found(members.size());
    parallel_for(members.size(), thread_count(kOpenedAtOnce), [&](uint64_t i, unsigned /*thread*/) {
      if (members[i].is_open() || *known[i]) return;
      try {
        found[i] = read_facts(members[i].path, read_metadata(members[i].path));
      } catch (const Error& error) {
        // Any other failure is met again below, and becomes that member's problem.
        if (is_no_fault_of_the_file(error)) throw;
      }
    });
    for (size_t i = 0; i < members.size(); ++i) {
      if (found[i]) *known[i] = std::move(found[i]);
    }
  }
  for (Member& member : members) open(member);
}

bool Examiner::holds_weights(const Member& member) {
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
    return false;
  }
}

Likeness Examiner::compare(const Member& a, const Member& b) {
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

void Examiner::forget(const std::filesystem::path& path) {
  const auto seen = seen_.extract(path);
  if (!seen) return;
  for (const auto& [other, likeness] : seen.mapped().likeness) seen_[other].likeness.erase(path);
}

}  // namespace ckavg
