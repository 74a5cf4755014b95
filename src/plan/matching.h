#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// An input's weights, less those that the user's patterns leave out.
struct Candidates {
  const Checkpoint* checkpoint;
  std::vector<Weights::Item> items;
};

/// For entries of the donor: each input's counterpart.
using CounterpartsByEntry = std::unordered_map<const Entry*, const std::vector<const Entry*>*>;

/// A set of the donor's weights, and each one's counterparts in all the inputs.
struct MatchedSet {
  std::vector<Weights::Item> items;
  std::vector<std::vector<const Entry*>> counterparts;  ///< For each item, one for each input.

  /// With --missing mean, the items that several inputs have, but not all. A counterpart is null
  /// where an input lacks the item.
  std::vector<std::pair<Weights::Item, std::vector<const Entry*>>> partial;

  /// The entries that are quantisation codes or their scales, each with the name of its scheme.
  std::unordered_map<const Entry*, std::string_view> quantised;

  /// --align matched a tensor with the one that it is tied to, for lack of its own name.
  bool has_tied_counterparts = false;

  /// The identities of the donor's tensors that a mean would break, as invariants.h describes.
  std::unordered_set<std::string> kept;

  /// An index that refers to this set, and must not outlive it.
  [[nodiscard]] CounterpartsByEntry by_entry(const Checkpoint& donor) const;
};

/// For each item of `from`, the entry of that name in `to`, or null. Where the format of `to`
/// leaves tied names out, a name finds what its twin finds.
std::vector<const Entry*> look_up(const Candidates& from, const Candidates& to);

/// Gives `other`'s items the donor's names, if the two differ only by a wrapper's prefix or by the
/// numbers of their layers. Returns whether any name changed.
bool match_by_structure(const Candidates& donor, Candidates& other);

/// The names for which `look_up` found nothing.
std::vector<std::string> unmatched(const Candidates& from, const std::vector<const Entry*>& found);

/// `look_up`, where a name that only one of them has is an error.
std::vector<const Entry*> match_names(const Candidates& donor, const Candidates& other);

}  // namespace ckavg
