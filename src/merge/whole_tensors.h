// Tensors that an input holds whole: all those of a fine-tuned model, or the few that an adapter
// saves beside its factors. Each such tensor replaces the base's tensor in one place (see
// base_model.h).
#pragma once

#include <string>
#include <vector>

#include "merge/base_model.h"
#include "recipe/recipe.h"

namespace ckavg::merging {

/// One input of a merge.
struct Source {
  const Checkpoint& checkpoint;
  std::vector<Weights::Item> items;  ///< After --rename.

  [[nodiscard]] std::string label() const;
};

using NameTest = std::function<bool(const std::string&)>;

/// Puts each of `items` into `variant`. An item with no place in the base gets a new place if the
/// item is part of a head, or if `is_new` returns true for its name. Returns the names of the items
/// that remain without a place, except optional tensors and duplicates of a placed table of tokens.
/// Throws if a tensor does not fit its place.
std::vector<std::string> place_whole_tensors(const Source& source,
                                             const std::vector<Weights::Item>& items,
                                             const NameTest& is_new, BaseModel& base,
                                             Variant& variant);

/// Returns a fine-tuned model as a variant of the base. Without --align, throws if either model has
/// a weight that the other lacks, other than a head.
Variant variant_of_model(const Source& source, BaseModel& base, const Recipe::Tensors& options,
                         const NameTest& is_wanted, Diagnostics& found);

/// Throws the error for tensors that have no place in the base.
[[noreturn]] void fail_no_place_in_base(const Source& source, const std::vector<std::string>& names,
                                        const BaseModel& base, std::string_view more_advice = {});

}  // namespace ckavg::merging
