// Updates the base's config for a merge that unties the head, changes the vocabulary or adds a head
// for a task.
#pragma once

#include <optional>
#include <string>

#include "merge/base_model.h"

namespace ckavg::merging {

struct ConfigChanges {
  bool unties_head = false;
  std::optional<std::pair<uint64_t, uint64_t>> vocabulary;  ///< The size before and after.
  std::optional<uint64_t> labels;                           ///< The number of labels of a new head.

  /// The config of an input that has the new head: a model's, or an adapter's.
  Json task;

  [[nodiscard]] bool empty() const { return !unties_head && !vocabulary && !labels; }
};

/// Returns the class that a model's or an adapter's config names, or an empty string.
std::string class_of(const Json& config);

/// Returns the text of the base's config with `changes` applied, and with the dtype `cast` if set.
std::string merged_config(const BaseModel& base, const ConfigChanges& changes,
                          std::optional<DType> cast);

}  // namespace ckavg::merging
