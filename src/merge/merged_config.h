// Keeps the base's config true of a merge that unties the head, changes the vocabulary or adds a
// head for a task.
#pragma once

#include <optional>
#include <string>

#include "merge/base_model.h"

namespace ckavg::merging {

struct ConfigChanges {
  bool unties_head = false;
  std::optional<std::pair<uint64_t, uint64_t>> vocabulary;  ///< Its size before and after.
  std::optional<uint64_t> labels;                           ///< Of a new head.

  /// The config of an input that has the new head: a model's, or an adapter's.
  Json task;

  [[nodiscard]] bool empty() const { return !unties_head && !vocabulary && !labels; }
};

/// The text of the base's config with the changes, and with the dtype of `cast`.
std::string merged_config(const BaseModel& base, const ConfigChanges& changes,
                          std::optional<DType> cast);

/// Whether the merged model gives scores to tokens, and so needs a head even if no input names one.
/// `task` is the config of an input.
bool has_token_head(const BaseModel& base, const Json& task);

/// The name under which to write a head that the base ties to its embedding. Throws if the model's
/// loader would not take an untied head.
std::string name_for_untied_head(const BaseModel& base, const Tie& tie);

}  // namespace ckavg::merging
