// Matches tensors by name between the donor (the input whose structure the output keeps) and the
// other inputs. A tensor's match in another input is its "counterpart".
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// An input's weights, without the weights that the user's patterns leave out.
struct Candidates {
  const Checkpoint* checkpoint;
  std::vector<Weights::Item> items;
};

/// Maps an entry of the donor to its counterpart in each input.
using CounterpartsByEntry = std::unordered_map<const Entry*, const std::vector<const Entry*>*>;

/// A set of the donor's weights, and each weight's counterparts in all the inputs.
struct MatchedSet {
  std::vector<Weights::Item> items;
  std::vector<std::vector<const Entry*>> counterparts;  ///< Indexed by item, and then by input.

  /// With --missing mean, the items that several inputs have, but not all. A counterpart is null
  /// where an input lacks the item.
  std::vector<std::pair<Weights::Item, std::vector<const Entry*>>> partial;

  /// The entries that are quantisation codes or their scales, each with the name of its scheme.
  std::unordered_map<const Entry*, std::string_view> quantised;

  /// Whether --align matched some tensor through a tied name, because an input lacks the tensor's
  /// own name.
  bool has_tied_counterparts = false;

  /// The identities of the donor's tensors that a mean would break, as invariants.h describes.
  std::unordered_set<std::string> kept;

  /// Returns an index into this set. The index must not outlive the set.
  [[nodiscard]] CounterpartsByEntry by_entry(const Checkpoint& donor) const;
};

/// Returns, for each item of `from`, the entry of the same name in `to`, or null. If the format of
/// `to` stores tied tensors only once, a missing name gets the entry that was found for a name tied
/// to it in `from`.
std::vector<const Entry*> look_up(const Candidates& from, const Candidates& to);

/// Renames `other`'s items to the donor's names, if the two lists of names differ only by a
/// wrapper's prefix or by the numbers of their layers. Returns whether any name changed.
bool match_by_structure(const Candidates& donor, Candidates& other);

/// Returns the names for which `look_up` found nothing.
std::vector<std::string> unmatched(const Candidates& from, const std::vector<const Entry*>& found);

/// Like `look_up`, but throws if only one of the two inputs has some name.
std::vector<const Entry*> match_names(const Candidates& donor, const Candidates& other);

}  // namespace ckavg
