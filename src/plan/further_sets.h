// The sets of weights besides the model, such as an EMA, a critic or a normaliser. Each such set of
// the donor (the input whose structure the output keeps) is averaged with the set of the same key
// in the other inputs.
#pragma once

#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "plan/matcher.h"
#include "plan/tensor_filter.h"
#include "plan/tensor_sets.h"

namespace ckavg {

/// The result of comparing one of the donor's sets across the inputs.
struct FurtherSet {
  enum class Verdict : uint8_t {
    averaged,
    frozen,       ///< Every input has the same values, so the donor's are the average.
    bookkeeping,  ///< The values do not change as weights do, so a mean would be meaningless.
    unmatched,    ///< The set should be averaged but cannot be, which deserves a warning.
  };

  Verdict verdict = Verdict::averaged;
  std::string reason;  ///< Empty if the set is averaged.
  MatchedSet matched;
};

/// Decides, by comparing the inputs, whether each set besides the model is averaged.
class FurtherSets {
 public:
  /// `is_one_run` is true if the inputs are known to be checkpoints of one training. All the
  /// arguments must outlive the object.
  FurtherSets(std::span<const CheckpointPtr> inputs, size_t donor, const Matcher& matcher,
              TensorFilter& filter, const MatchedSet& model, bool is_one_run);

  [[nodiscard]] FurtherSet compare(const ClassifiedSet& set);

 private:
  [[nodiscard]] Weights find_in(const Checkpoint& input, const ClassifiedSet& set);
  [[nodiscard]] bool is_counter(const Entry& entry, const std::string& name) const;
  [[nodiscard]] bool is_nameless_copy(const Weights& own) const;
  [[nodiscard]] std::string find_obstacle(const MatchedSet& set) const;
  [[nodiscard]] bool has_unrelated_input(const MatchedSet& set) const;

  std::span<const CheckpointPtr> inputs_;
  size_t donor_index_;
  const Checkpoint& donor_;
  const Matcher& matcher_;
  TensorFilter& filter_;
  const MatchedSet& model_;
  bool is_one_run_;
  std::set<Shape> model_shapes_;  // The shapes of the model's floating tensors.

  using EntriesByKey = std::unordered_map<std::string, std::vector<size_t>>;
  std::unordered_map<const Checkpoint*, EntriesByKey> entries_by_key_;
};

}  // namespace ckavg
