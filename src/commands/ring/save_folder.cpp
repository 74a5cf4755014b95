#include "commands/ring/save_folder.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "commands/average/result.h"
#include "commands/ring/running.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Returns the versions of the average's files, which let pruning delete the average without reading
// it. Returns "" if the files are not exactly the `written` ones, since files that someone else
// added must not be deleted with the average.
std::string versions_if_only_ours(const Location& average, const Contents& written) {
  const Inventory files(average);
  const auto is_same = [](const auto& found, const auto& ours) {
    return found.first == ours.first &&
           ours.second.starts_with(fmt::format("{}-", found.second.size));
  };
  return std::ranges::equal(files.snapshot(), written, is_same) ? files.versions() : "";
}

}  // namespace

Lock lock_save_folder(const Location& folder, const RunOptions& options,
                      const std::function<void()>& waiting) {
  Store& store = store_of(folder);
  const Location lock = folder / ".ckavg-ring.lock";
  Lock held = store.lock(lock, options.fsync, waiting);
  store.recover(lock);
  return held;
}

Diagnostics prune_and_store(StateFile& file, const RunOptions& options) {
  const Pruning done = prune(file.state(), options);
  if (!done.gone.empty() || !done.changed.empty()) {
    file.apply([done](RingState& state) { done.apply_to(state); });
    file.store();
    file.settle();
  }
  return done.diagnostics;
}

Recipe resolve(const RingOptions& options) {
  if (options.save_dir.empty()) fail(ErrorKind::usage, "--save-dir is missing");
  if (options.window < 1) {
    fail(ErrorKind::usage, "--window must be 1 or more, not {}", options.window);
  }
  if (options.max_checkpoints_kept == 0) {
    fail(ErrorKind::usage, "--max-checkpoints-kept cannot be 0. Below 0 keeps every average");
  }
  static const Pattern suffix(R"((\.[A-Za-z]\w*)+)");
  if (!options.suffix.empty() && !suffix.match(options.suffix))
    fail(ErrorKind::usage, "--suffix takes one such as .ckpt, not {}", quote(options.suffix));
  check_running(options.running);
  OptionNames context = {"a ring"};
  if (options.window != 1) context.emplace_back("--window");
  if (!options.running.empty()) context.emplace_back("--running");
  Recipe recipe = resolve(options.average, context);
  recipe.tensors.accumulates = !options.running.empty();
  return recipe;
}

SaveFolder::SaveFolder(const RingOptions& options, Recipe recipe, const std::string& command,
                       const std::function<void()>& waiting)
    : options_(options),
      recipe_(std::move(recipe)),
      lock_(lock_save_folder(options.save_dir, options.average.run, waiting)),
      file_(options.save_dir, command, options.average.run) {
  check_same_kind(state(), options);
}

AverageResult SaveFolder::save_average(const Step& step) {
  Choice choice = step.choice;
  Recipe recipe = recipe_;
  const bool is_running = !options_.running.empty();
  const RunningStep running =
      is_running ? continue_running(state(), step.position, options_.running, choice, recipe)
                 : RunningStep{.count = 0};
  spare(running.to_spare);
  Job job(choice, std::move(recipe), options_.suffix.empty() ? "" : step.stem + options_.suffix);
  // Once the inputs are open, the engine notices any change. This check covers the time between
  // choosing and opening them.
  for (const CheckpointOnDisk* input : step.inputs) {
    if (input->is_still_current()) continue;
    fail(ErrorKind::io, "{} changed while it was being read", quote(input->path().native()));
  }
  const std::string name =
      step.stem + (options_.suffix.empty() ? std::string(job.writer().suffix) : options_.suffix);
  if (running.done) {
    job.lay_out(options_.save_dir / running.done->path.filename());
    job.report(finish());
    return job.result();
  }
  Tracked average{.path = state().folder / name,
                  .position = step.position,
                  .number = running.count,
                  .running = running.kind,
                  .recipe = running.recipe};
  const Retention retention = retention_at(step);
  job.report(predict_pruning_warnings(average, retention));
  Layout layout = job.lay_out(options_.save_dir / name);
  for (OutputFile& file : layout.files) file.wants_checksum = true;
  Destination destination = job.check_destination(
      layout, {.is_expendable = [&](const Location&) { return is_expendable(average.path); }});
  if (step.before_writing) step.before_writing();

  const std::unique_ptr<Draft> draft = destination.begin();
  const Contents contents = job.write_whole(layout, *draft);
  average.contents = digest_of(contents);
  average.status = Tracked::Status::pending;
  file_.apply(
      [average](RingState& state) { state.averages.insert(state.averages.begin(), average); });
  if (!may_defer_storing()) store();
  try {
    destination.publish(*draft);
  } catch (const Error&) {
    // Publishing may have failed after the average reached its final path. Its entry must then
    // survive the rollback.
    if (is_own_output(average.path)) file_.settle();
    throw;
  }
  file_.settle();
  job.report(destination.diagnostics());

  average.versions = versions_if_only_ours(average.path, contents);
  average.status =
      state().command == "watch" ? Tracked::Status::unannounced : Tracked::Status::current;
  file_.apply([average, retention](RingState& state) {
    enter(state.averages, average);
    expire(state, retention);
  });
  file_.settle();
  if (!may_defer_storing()) job.report(finish());
  return job.result();
}

void SaveFolder::spare(const std::vector<Location>& averages) {
  if (averages.empty()) return;
  file_.apply([averages](RingState& state) {
    for (Tracked& item : state.averages) {
      if (std::ranges::count(averages, item.path) > 0) item.status = Tracked::Status::spared;
    }
  });
}

Retention SaveFolder::retention_at(const Step& step) const {
  const int64_t kept = options_.max_checkpoints_kept;
  const bool prunes_inputs = options_.prune_inputs && kept >= 0;
  Retention retention{.averages = kept,
                      .checkpoints = prunes_inputs ? std::max(options_.window, kept) : -1,
                      .newest = step.position};
  for (const Choice::Input& input : step.choice.inputs)
    retention.inputs.insert(resolved(input.path));
  return retention;
}

// Returns the warnings that pruning would raise. They are found before anything is published, so
// that --strict can still stop the step.
Diagnostics SaveFolder::predict_pruning_warnings(const Tracked& average,
                                                 const Retention& retention) const {
  Diagnostics found;
  if (options_.prune_inputs && options_.max_checkpoints_kept < 0) {
    found.add(Code::nothing_pruned,
              "--prune-inputs deletes nothing while --max-checkpoints-kept keeps all");
  }
  if (!options_.average.run.strict || options_.max_checkpoints_kept < 0) return found;
  RingState after = {
      .command = state().command, .folder = state().folder, .averages = state().averages};
  if (state().command == "ring") after.checkpoints = state().checkpoints;
  enter(after.averages, average);
  expire(after, retention);
  found.add(prune(after, options_.average.run, true).diagnostics);
  return found;
}

// Returns whether the file or folder at `average` may be replaced by a new average.
bool SaveFolder::is_expendable(const Location& average) const {
  const auto is_known = [&](const Tracked& item) { return item.is_at(average); };
  const auto known =
      std::ranges::find_if(state().averages.rbegin(), state().averages.rend(), is_known);
  const bool is_on_record = known != state().averages.rend();
  if (is_on_record && known->status == Tracked::Status::spared) return false;
  if (is_folder(average)) return true;  // The folder's ckavg.json shows which files have changed.
  const CheckpointOnDisk found(average, options_.average.run);
  const auto matches = [&](const Tracked& item) {
    return is_known(item) && found.is_unchanged_since(item);
  };
  if (std::ranges::any_of(state().averages, matches)) return true;
  const auto was_published = [&](const Tracked& item) {
    return is_known(item) && item.status != Tracked::Status::pending;
  };
  return std::ranges::none_of(state().averages, was_published) && is_own_output(average);
}

// Writing a long state file after each of many quick steps would take quadratic time, so `watch`
// may defer the write. After a kill, `watch` repeats the steps that were not stored. A running
// average cannot repeat steps, since the checkpoints may be gone by then.
bool SaveFolder::may_defer_storing() const {
  constexpr size_t kShortState = 32;
  return state().command == "watch" && options_.running.empty() &&
         state().checkpoints.size() > kShortState && Clock::now() < store_again_at_;
}

void SaveFolder::store() {
  constexpr int kWorkForEachStoring = 20;
  const Clock::time_point start = Clock::now();
  if (!file_.store()) return;
  store_again_at_ = Clock::now() + kWorkForEachStoring * (Clock::now() - start);
}

Diagnostics SaveFolder::finish() {
  store();
  file_.settle();
  return prune_and_store(file_, options_.average.run);
}

// Entries for deleted checkpoints that are still in the window are kept, so that a warning can name
// them. Expired entries are left for pruning.
void SaveFolder::forget_deleted_checkpoints(const std::function<bool(const Tracked&)>& is_present) {
  std::set<Location> gone;
  int64_t newer = 0;
  for (const Tracked& item : std::views::reverse(state().checkpoints)) {
    const bool is_within_reach = item.is_live() && ++newer <= options_.window;
    if (is_within_reach || item.status == Tracked::Status::expired ||
        (is_present && is_present(item)))
      continue;
    if (paths_of_checkpoint(item.path).empty()) gone.insert(item.path);
  }
  if (gone.empty()) return;
  file_.apply([gone](RingState& state) {
    std::erase_if(state.checkpoints, [&](const Tracked& item) { return gone.contains(item.path); });
  });
}

void SaveFolder::mark_announced(const Location& average) {
  file_.apply([place = place_of(average)](RingState& state) {
    for (Tracked& item : state.averages) {
      if (item.is_at(place) && item.is_live()) item.status = Tracked::Status::current;
    }
  });
  if (!may_defer_storing()) store();
  file_.settle();
}

}  // namespace ckavg
