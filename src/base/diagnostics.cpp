#include "base/diagnostics.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

struct Row {
  Code code;
  std::string_view name;
  Severity severity = Severity::warning;
};

// Scripts depend on these names, so a released one never changes.
constexpr auto kRows = std::to_array<Row>({
    {Code::same_file, "same-file"},
    {Code::mixed_dtypes, "mixed-dtypes"},
    {Code::unmatched_pattern, "unmatched-pattern"},
    {Code::lora_factors, "lora-factors"},
    {Code::placeholder_data, "placeholder-data"},
    {Code::numpy_arrays, "numpy-arrays"},
    {Code::lookup_tables, "lookup-tables"},
    {Code::weights_left_out, "weights-left-out"},
    {Code::nan, "nan"},
    {Code::infinite, "infinite"},
    {Code::clamped, "clamped"},
    {Code::misleading_suffix, "misleading-suffix"},
    {Code::set_aside, "set-aside"},
    {Code::resumed, "resumed"},
    {Code::restarted, "restarted"},
    {Code::window_not_full, "window-not-full"},
    {Code::too_few, "too-few"},
    {Code::input_left_out, "input-left-out"},
    {Code::not_deleted, "not-deleted"},
    {Code::nothing_pruned, "nothing-pruned"},
    {Code::command_failed, "command-failed"},
    {Code::no_average, "no-average"},
    {Code::earlier_release, "earlier-release"},
    {Code::two_trainings, "two-trainings"},
    {Code::same_step, "same-step"},
    {Code::unplaced_checkpoint, "unplaced-checkpoint"},
    {Code::uncertain_order, "uncertain-order"},
    {Code::mixed_runs, "mixed-runs"},
    {Code::unfinished_save, "unfinished-save"},
    {Code::input_order, "input-order"},
    {Code::ranks_averaged, "ranks-averaged"},
    {Code::run_as_input, "run-as-input"},
    {Code::weights_not_averaged, "weights-not-averaged"},
    {Code::integers_differ, "integers-differ"},
    {Code::lora_scaling, "lora-scaling"},
    {Code::label_order, "label-order"},
    {Code::vocabulary, "vocabulary"},
    {Code::tied_head, "tied-head"},
    {Code::unrelated, "unrelated"},
    {Code::diverged, "diverged"},
    {Code::negative_variance, "negative-variance"},
    {Code::same_hash, "same-hash"},
    {Code::unpinned, "unpinned"},
    {Code::from_cache, "from-cache"},
    {Code::unreachable, "unreachable"},
    {Code::unguarded, "unguarded"},
    {Code::files_lacking, "files-lacking"},
    {Code::master_weights, "master-weights"},
    {Code::hashes_left_out, "hashes-left-out"},
    {Code::partly_aligned, "partly-aligned"},
    {Code::long_first_step, "long-first-step"},
    {Code::coarse_inputs, "coarse-inputs"},
    {Code::running_restarted, "running-restarted"},
    {Code::ambiguous_score, "ambiguous-score"},
    {Code::equal_scores, "equal-scores"},
    {Code::no_effect, "no-effect"},
    {Code::foreign_dtype, "foreign-dtype"},
    {Code::options_changed, "options-changed"},
    {Code::pruning_undone, "pruning-undone"},
    {Code::configs_differ, "configs-differ"},
    {Code::no_score, "no-score"},
    {Code::doubtful_score, "doubtful-score"},
    {Code::old_checkpoint, "old-checkpoint"},
    {Code::passed_over, "passed-over", Severity::note},
    {Code::ranking, "ranking", Severity::note},
    {Code::fewer_allowed, "fewer-allowed", Severity::note},
    {Code::dangling_link, "dangling-link", Severity::note},
    {Code::part_exists, "part-exists", Severity::note},
    {Code::link_target_kept, "link-target-kept", Severity::note},
    {Code::aligned, "aligned", Severity::note},
    {Code::lora_error, "lora-error", Severity::note},
    {Code::lora_rank, "lora-rank", Severity::note},
    {Code::batch_norm, "batch-norm", Severity::note},
    {Code::kept, "kept", Severity::note},
    {Code::settings_differ, "settings-differ", Severity::note},
    {Code::merged, "merged", Severity::note},
    {Code::earlier_note, "earlier-note", Severity::note},
});

static_assert(kRows.size() == static_cast<size_t>(Code::earlier_note) + 1 &&
                  std::ranges::is_sorted(kRows, {}, &Row::code),
              "the table is indexed by Code");

const Row& row_of(Code code) { return kRows.at(static_cast<size_t>(code)); }

}  // namespace

void Diagnostics::add_formatted(Code code, std::string message) {
  add({.code = std::string(name_of(code)),
       .severity = row_of(code).severity,
       .message = std::move(message)});
}

void Diagnostics::add(const Diagnostic& diagnostic) {
  if (std::ranges::find(list_, diagnostic) == list_.end()) list_.push_back(diagnostic);
}

void Diagnostics::add(const Diagnostics& more) {
  for (const Diagnostic& diagnostic : more) add(diagnostic);
}

std::vector<Diagnostic> Diagnostics::allowing(const std::vector<std::string>& allowed) const {
  std::vector<Diagnostic> list = list_;
  for (Diagnostic& diagnostic : list) {
    if (std::ranges::count(allowed, diagnostic.code) > 0) diagnostic.severity = Severity::note;
  }
  return list;
}

std::string_view name_of(Code code) { return row_of(code).name; }

std::string_view name_of(Severity severity) {
  return severity == Severity::warning ? "warning" : "note";
}

std::vector<std::string> warning_names() {
  std::vector<std::string> names;
  for (const Row& row : kRows) {
    if (row.severity == Severity::warning) names.emplace_back(row.name);
  }
  return names;
}

void check_code(std::string_view name) {
  if (std::ranges::find(kRows, name, &Row::name) != kRows.end()) return;
  const auto similar =
      std::ranges::find_if(kRows, [&](const Row& row) { return is_misspelling(name, row.name); });
  fail(ErrorKind::usage, "--allow takes a warning's code, and {} is not one. {}", quote(name),
       similar != kRows.end() ? fmt::format("Did you mean {}?", similar->name)
                              : "Each warning ends with its code");
}

void refuse_warnings(const std::vector<Diagnostic>& diagnostics) {
  std::string lines;
  for (const auto& [code, severity, message] : diagnostics) {
    if (severity == Severity::warning) lines += fmt::format("\n  {} [{}]", message, code);
  }
  if (lines.empty()) return;
  fail(ErrorKind::strict, "--strict stops at any warning. To accept one, add --allow CODE{}",
       lines);
}

}  // namespace ckavg
