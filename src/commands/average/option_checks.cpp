#include "commands/average/option_checks.h"

#include <algorithm>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "commands/average/weighting.h"
#include "model/arithmetic.h"
#include "engine/kernels.h"
#include "plan/alignment.h"
#include "select/selection.h"
#include "store/store.h"

namespace ckavg {

namespace fs = std::filesystem;

void check_options(const AverageOptions& options) {
  check_selection(options.selection);
  if (!options.weights.empty() && !options.weighting.empty()) {
    fail(ErrorKind::usage, "give either --weights or --weighting");
  }
  const bool is_post_hoc = Weighting::parse(options.weighting).kind == Weighting::Kind::posthoc;
  if (is_post_hoc == options.input_widths.empty()) {
    fail(ErrorKind::usage, "--weighting posthoc:WIDTH and --input-widths go together");
  }
  if (options.weights.empty() && options.fixed_inputs.empty() && !options.normalize &&
      !is_post_hoc) {
    fail(ErrorKind::usage, "--no-normalize goes with --weights");
  }
  if (selects(options.selection) && !options.weights.empty()) {
    fail(ErrorKind::usage, "--weights is for listed inputs. To weigh a selection, use --weighting");
  }
  if (selects(options.selection) && options.metadata_from) {
    fail(ErrorKind::usage,
         "--metadata-from is for listed inputs. A selection's donor is its newest or its best");
  }
  if (options.part && (options.part->index < 0 || options.part->index >= options.part->count ||
                       options.part->count > 100'000)) {
    fail(ErrorKind::usage, "--part takes I/N, with I from 0 to N - 1");
  }
  if (options.run.threads > 1024) fail(ErrorKind::usage, "--threads takes at most 1024");
  // Each of these throws if its value is malformed.
  if (!options.weights.empty()) Arithmetic::weighted(options.weights, options.normalize);
  std::ranges::for_each(options.input_widths, check_width);
  for (const std::string& rule : options.renames) const Rename rename(rule);
  if (!options.dtype.empty()) parse_floating_dtype(options.dtype);
  for (const std::string& expression : options.include) const Pattern pattern(expression);
  for (const std::string& expression : options.exclude) const Pattern pattern(expression);
  for (const std::string& code : options.run.allow) check_code(code);
  chosen_kernels();
}

void check_repeatable(const AverageOptions& options, std::string_view what) {
  if (!options.weights.empty() || options.metadata_from || options.dry_run || options.part ||
      !options.fixed_inputs.empty()) {
    fail(ErrorKind::usage,
         "weights, metadata_from, fixed_inputs, dry_run and part do not apply to {}", what);
  }
  if (Weighting::parse(options.weighting).subtracts()) {
    fail(ErrorKind::usage, "--weighting {} does not apply to {}", options.weighting, what);
  }
  check_options(options);
}

void check_named(const fs::path& output) {
  if (output.empty()) fail(ErrorKind::usage, "no output is named: give -o OUTPUT");
  if (is_url(output)) store_of(output).check_writable(output, Form::file);
}

std::string describe_options(const AverageOptions& options, const fs::path& output) {
  std::string text =
      fmt::format("{} {} {} {} {} {} {}", options.weighting,
                  options.integers ? static_cast<int>(*options.integers) : -1,
                  options.accumulate_float64, options.dtype, options.drop_optimizer,
                  static_cast<int>(options.format), output.extension() == ".safetensors");
  for (const auto* list : {&options.keys, &options.include, &options.exclude}) {
    text += " /";
    for (const std::string& item : *list) text += ' ' + shell_word(item);
  }
  // These came later, and are left out where they are not set, so that stored scores still hold.
  if (options.align) text += " align";
  if (options.lora == Lora::exact) text += " exact";
  for (const std::string& rule : options.renames) text += " rename " + shell_word(rule);
  return text;
}

}  // namespace ckavg
