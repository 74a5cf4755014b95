// Averages tables that have a row for each token, such as an embedding, in inputs whose
// vocabularies differ in size. A fine-tune's new tokens may have added rows to the table, or have
// taken spare rows with which its base padded the table.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/checkpoint.h"
#include "plan/plan.h"

namespace ckavg {

/// Returns whether the two shapes of the tensor `name` differ in nothing but the size of a
/// vocabulary.
bool differ_in_vocabulary(const std::string& name, const Shape& a, const Shape& b);

/// Handles embedding tables whose inputs have different vocabularies. A row is averaged only if it
/// stands for a token in every input.
class Vocabularies {
 public:
  /// `inputs` and `plan` must outlive this object.
  Vocabularies(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe::Tensors& options,
               Plan& plan)
      : inputs_(inputs),
        donor_(donor),
        align_(options.align),
        missing_(options.missing),
        plan_(plan) {}

  /// `mean` is the average of one table from each input. `own` is that table in the donor, the
  /// input that supplies whatever is not averaged. With --align, the result is `mean` in the rows
  /// that stand for a token in every input, and `own` in the other rows. If --missing mean is given
  /// as well, each of those other rows is instead the mean of the inputs that have a token there.
  /// Without --align the result is `mean`, with a warning if it mixes a token with a spare row.
  ValuePtr limit_to_shared_rows(const ValuePtr& mean, const Tensor& own);

 private:
  [[nodiscard]] std::vector<uint64_t> rows_in_use(const Sum& sum, size_t axis);
  [[nodiscard]] static ValuePtr rows_up_to(uint64_t end, const Value& mean, const Tensor& own,
                                           size_t axis, const std::vector<uint64_t>& rows);
  void report_unshared_rows(const std::string& name, const std::vector<uint64_t>& rows);

  std::span<const CheckpointPtr> inputs_;
  size_t donor_;
  bool align_;
  Missing missing_;
  Plan& plan_;
  std::optional<std::vector<std::optional<uint64_t>>> token_counts_;  // Read on first use.
};

}  // namespace ckavg
