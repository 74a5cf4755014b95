#include "commands/ring/running.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/text.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Normalises the value of --running, so that "0.90" and ".9" compare equal.
std::string kind_of(const std::string& running) {
  const std::optional<double> decay = parse_number(running);
  return decay ? fmt::format("{}", *decay) : running;
}

std::string describe_kind(const std::string& kind) {
  return kind.empty() ? "averages of a window" : "averages by --running " + kind;
}

// Returns a digest of only the options that choose tensors. The output's format and the sum's
// precision may safely change from step to step.
std::string digest_of_tensors(const Recipe& recipe) {
  return digest_of(Recipe{.tensors = recipe.tensors}.digest({}));
}

}  // namespace

void check_running(const std::string& running) {
  const double decay = parse_number(running).value_or(0);
  if (running.empty() || running == "mean" || (decay > 0 && decay < 1)) return;
  fail(ErrorKind::usage, "--running takes mean, or a decay between 0 and 1, not {}",
       quote(running));
}

void check_same_kind(const RingState& state, const RingOptions& options) {
  if (state.averages.empty() || !state.averages.back().is_live()) return;
  const std::string& kind = state.averages.back().running;
  if (kind == kind_of(options.running) || !is_taken(state.averages.back().path)) return;
  fail(ErrorKind::usage, "{} holds {}. Give {} a --save-dir of their own",
       quote(options.save_dir.native()), describe_kind(printable(kind)),
       describe_kind(options.running));
}

RunningStep continue_running(const RingState& state, Position position, const std::string& running,
                             Choice& choice, Recipe& recipe) {
  RunningStep step{.kind = kind_of(running), .recipe = digest_of_tensors(recipe)};
  const std::string newest = quote(choice.inputs.front().path.native());
  std::vector<const Tracked*> earlier;
  std::vector<const Tracked*> abandoned;
  for (const Tracked& average : state.averages) {
    if (average.status == Tracked::Status::abandoned) abandoned.push_back(&average);
    if (!average.is_live()) continue;
    if (average.position < position) earlier.push_back(&average);
    if (average.position == position && is_taken(average.path)) step.done = average;
    if (average.position > position && !step.done) {
      choice.diagnostics.add(
          Code::input_left_out,
          "{} came after a later checkpoint, so the running average goes on without it", newest);
    }
  }
  if (step.done) return step;

  const auto intact = std::find_if(earlier.rbegin(), earlier.rend(), [&](const Tracked* average) {
    return CheckpointOnDisk(average->path, recipe.execution.run).is_unchanged_since(*average);
  });
  if (intact != earlier.rend()) {
    const Tracked* before = *intact;
    if (before != earlier.back()) {
      choice.diagnostics.add(Code::input_left_out,
                             "{} was deleted or changed, so the running average goes on from {}, "
                             "without what came between",
                             quote(earlier.back()->path.native()), quote(base_name(before->path)));
    }
    if (!before->recipe.empty() && before->recipe != step.recipe) {
      choice.diagnostics.add(Code::options_changed,
                             "{} was made with another --key, --include, --exclude, --integers, "
                             "--align or --rename, so some of its tensors are not the mean that "
                             "this step assumes",
                             quote(base_name(before->path)));
    }
    step.count = before->number + 1;
    const double decay = parse_number(running).value_or(0);
    recipe.weighing.listed = running == "mean" ? std::vector{1, static_cast<double>(before->number)}
                                               : std::vector{1 - decay, decay};
    // In float64 the sum is rounded only once, so errors accumulate as slowly as possible.
    recipe.weighing.sum_in_float64 = true;
    choice.inputs.front().rank = 1;
    choice.inputs.push_back({.path = before->path, .rank = 0});
    choice.is_listed = false;
  } else if (!earlier.empty()) {
    choice.diagnostics.add(Code::running_restarted,
                           "{} was deleted or changed, so the running average starts again at {}",
                           quote(earlier.back()->path.native()), newest);
  } else if (!abandoned.empty() && abandoned.back()->number > 1) {
    for (const Tracked* average : abandoned) step.to_spare.push_back(average->path);
    choice.diagnostics.add(
        Code::running_restarted,
        "training went back to before every average that is kept, so the running "
        "average starts again at {}. {} will not be deleted",
        newest, quote(base_name(abandoned.back()->path)));
  }
  return step;
}

}  // namespace ckavg
