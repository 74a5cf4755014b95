// Warnings and notes. Each has a code that scripts can act on, and docs/diagnostics.md lists them.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckavg/diagnostic.h"

namespace ckavg {

enum class Code : uint8_t {
  // Warnings.
  same_file,
  mixed_dtypes,
  unmatched_pattern,
  lora_factors,
  placeholder_data,
  numpy_arrays,
  lookup_tables,
  weights_left_out,
  nan,
  infinite,
  clamped,
  misleading_suffix,
  set_aside,
  resumed,
  restarted,
  window_not_full,
  too_few,
  input_left_out,
  not_deleted,
  nothing_pruned,
  command_failed,
  no_average,
  earlier_release,
  two_trainings,
  same_step,
  unplaced_checkpoint,
  uncertain_order,
  mixed_runs,
  unfinished_save,
  input_order,
  ranks_averaged,
  run_as_input,
  weights_not_averaged,
  integers_differ,
  lora_scaling,
  label_order,
  vocabulary,
  tied_head,
  unrelated,
  diverged,
  negative_variance,
  same_hash,
  unpinned,
  from_cache,
  unreachable,
  unguarded,
  files_lacking,
  master_weights,
  hashes_left_out,
  partly_aligned,
  long_first_step,
  coarse_inputs,
  running_restarted,
  ambiguous_score,
  equal_scores,
  no_effect,
  foreign_dtype,
  options_changed,
  pruning_undone,
  configs_differ,
  no_score,
  doubtful_score,
  old_checkpoint,
  // Notes.
  passed_over,
  ranking,
  fewer_allowed,
  dangling_link,
  part_exists,
  link_target_kept,
  aligned,
  lora_error,
  lora_rank,
  batch_norm,
  kept,
  settings_differ,
  merged,
  earlier_note,
};

/// A list of diagnostics in the order that they arose. Duplicates are dropped.
class Diagnostics {
 public:
  /// Adds a diagnostic. Callers must pass any text from a user or a file through `quote`.
  template <typename... Args>
  void add(Code code, fmt::format_string<const Args&...> format, const Args&... args) {
    add_formatted(code, fmt::format(format, args...));
  }

  void add(const Diagnostic& diagnostic);
  void add(const Diagnostics& more);

  [[nodiscard]] bool empty() const { return list_.empty(); }
  [[nodiscard]] auto begin() const { return list_.begin(); }
  [[nodiscard]] auto end() const { return list_.end(); }

  /// Returns the diagnostics, with each warning whose code is in `allowed` turned into a note.
  [[nodiscard]] std::vector<Diagnostic> allowing(const std::vector<std::string>& allowed) const;

 private:
  void add_formatted(Code code, std::string message);

  std::vector<Diagnostic> list_;
};

/// Returns the name that the JSON output and --allow use, such as "same-step".
std::string_view name_of(Code code);
std::string_view name_of(Severity severity);

/// The names of all the codes that are warnings.
std::vector<std::string> warning_names();

/// Throws a usage error unless `name` is the name of a code.
void check_code(std::string_view name);

/// Implements --strict: throws if any of `diagnostics` is a warning.
void refuse_warnings(const std::vector<Diagnostic>& diagnostics);

}  // namespace ckavg
