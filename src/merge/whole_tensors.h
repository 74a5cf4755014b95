// Tensors that an input holds whole: all those of a fine-tuned model, or the few that an adapter
// saves beside its factors. Each takes the place of the base's tensor.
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

/// Puts each of `items` into `variant`. One that has no place in the base gets a new place if it is
/// in a head, or if `is_new` accepts its name. Returns the names of the others that have no place,
/// unless they only repeat a tensor that has one. Throws if a tensor does not fit its place.
std::vector<std::string> place_whole_tensors(const Source& source,
                                             const std::vector<Weights::Item>& items,
                                             const NameTest& is_new, BaseModel& base,
                                             Variant& variant);

/// A fine-tuned model as a variant of the base. Without --align, it is an error if either has a
/// weight that the other lacks, other than a head.
Variant variant_of_model(const Source& source, BaseModel& base, const Recipe::Tensors& options,
                         const NameTest& is_wanted, Diagnostics& found);

/// Throws the error for tensors that have no place.
[[noreturn]] void fail_as_unplaced(const Source& source, const std::vector<std::string>& names,
                                   const BaseModel& base, std::string_view more_advice = {});

}  // namespace ckavg::merging
