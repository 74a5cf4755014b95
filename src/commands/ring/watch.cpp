#include <algorithm>
#include <chrono>
#include <ranges>
#include <set>
#include <thread>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/ring.h"
#include "commands/ring/resuming.h"
#include "commands/ring/save_folder.h"
#include "commands/ring/watched_run.h"
#include "engine/engine.h"
#include "store/download_cache.h"
#include "store/files.h"

namespace ckavg {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

Position position_of(const Member& member) { return {member.step.value_or(0), member.offset}; }

// Implements `watch`. Polls, since a network filesystem sends no notification of another machine's
// writes.
class Watcher {
 public:
  Watcher(const Location& run, const WatchOptions& options, const RingOptions& ring, Recipe recipe)
      : path_(run),
        options_(options),
        ring_(ring),
        selection_(ring.average.selection),
        folder_(ring, std::move(recipe), "watch",
                [&] {
                  fail(ErrorKind::io, "another ckavg is using {}", quote(ring.save_dir.native()));
                }),
        watched_(run, ring.average),
        downloads_(
            std::make_shared<DownloadCache>(DownloadCache::Keeps::all_but_copies, options.cache)) {}

  void run() {
    announce_missed_averages();
    for (auto last_change = Clock::now();; sleep()) {
      if (poll_through_outage()) {
        last_change = Clock::now();
      } else if (options_.idle_exit_seconds &&
                 Seconds(Clock::now() - last_change).count() >= *options_.idle_exit_seconds) {
        break;
      }
    }
    if (!is_folder(path_)) fail(ErrorKind::io, "the run {} is not a folder", quote(path_.native()));
    // A selection error about only two checkpoints is ignored. Two lone models, such as a teacher
    // and a backbone, are stray files and not two series.
    if (scan_error_ &&
        (scan_error_->kind() != ErrorKind::selection || watched_.complete_count() > 2)) {
      throw Error(*scan_error_);
    }
    warn_of_problems(std::numeric_limits<int64_t>::max());
    if (run_.members.empty() && !run_.unplaced.empty()) {
      warn(Code::no_average, fmt::format("the step of {} is not known, so nothing was averaged",
                                         quote(run_.unplaced.front().text)));
    }
    if (watched_.complete_count() == 0 && !watched_.data_files().empty()) {
      warn(Code::no_average,
           fmt::format("nothing was averaged, because watch takes a file with no floating-point "
                       "weights for a trainer's data: {}",
                       quote_some(watched_.data_files())));
    }
  }

 private:
  // Polls once, and tolerates a store that is down for a while, since a watch may run for weeks. An
  // outage does not count as idle time, since the trainer may have saved meanwhile. If the run has
  // never been reached, the error is thrown, because a wrong address is more likely.
  bool poll_through_outage() {
    try {
      if (was_cut_off_) {
        refresh_stores();
        folder_.file().load_and_redo();
        announce_missed_averages();
        // The outage may have interrupted pruning, and there may be no further checkpoint to
        // trigger it again.
        for (const Diagnostic& diagnostic : folder_.finish()) emit_once(diagnostic);
        was_cut_off_ = false;
      }
      return poll_and_store();
    } catch (const Error& error) {
      if (error.cause() != Cause::transient || !has_reached_run_) throw;
      warn(Code::unreachable, fmt::format("waiting, because ckavg {}", error.what()));
      was_cut_off_ = true;
      return true;
    }
  }

  // Polls once. Deferred changes to the state are stored even if a later step fails or is
  // interrupted.
  bool poll_and_store() {
    try {
      return poll();
    } catch (const Error&) {
      folder_.file().roll_back();
      folder_.file().store();
      throw;
    }
  }

  // Scans the run and averages each new checkpoint. Returns whether there was any activity.
  bool poll() {
    if (!scan()) return watched_.is_changing();
    bool is_busy = watched_.is_changing();
    shortlist_.clear();
    for (size_t i = 0; i < run_.members.size(); ++i) {
      const Member& member = run_.members[i];
      shortlist_.push_back(i);
      if (!watched_.needs_average(member)) continue;
      is_busy = true;
      if (watched_.awaits_earlier_checkpoint(member) || !try_step(i)) break;
      watched_.mark_done(member);
    }
    if (is_busy) {
      std::set<Position> present;
      for (const Member& member : run_.members) present.insert(position_of(member));
      folder_.forget_deleted_checkpoints(
          [&](const Tracked& item) { return present.contains(item.position); });
      for (const Diagnostic& diagnostic : folder_.finish()) emit_once(diagnostic);
    }
    return is_busy;
  }

  // Scans the folder, and returns false if its files do not form a run. That is not an error yet: a
  // folder of stray files may become a run once the trainer has saved.
  bool scan() {
    try {
      run_ = watched_.poll();
      scan_error_.reset();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::selection && error.kind() != ErrorKind::unsupported) throw;
      scan_error_ = error;
      warn(Code::no_average, fmt::format("waiting, because {}", error.what()));
    }
    has_reached_run_ = true;
    return !scan_error_;
  }

  // Returns the state's entry for `member`, or null if no entry has the same weights.
  const Tracked* record_of(const Member& member) {
    const Location place = place_of(member.path);
    for (const Tracked& item : std::views::reverse(folder_.state().checkpoints)) {
      const bool could_be = item.position == position_of(member) || item.is_at(place);
      if (could_be && watched_.on_disk_of(member).has_weights_of(item)) return &item;
    }
    return nullptr;
  }

  // Returns whether `member` still needs an average. A "best" or "last" copy that stands in for a
  // deleted numbered file does not.
  bool is_new(const Member& member) {
    const Tracked* record = record_of(member);
    if (record != nullptr && !record->is_live()) return false;
    const std::vector<Tracked>& averages = folder_.state().averages;
    const bool is_passed =
        !averages.empty() && averages.back().is_live() &&
        averages.back().position >= (record != nullptr ? record->position : position_of(member));
    return !is_passed || (record == nullptr && member.is_numbered());
  }

  // Saves the average for the member at index `newest`, if that member is new. Returns false if the
  // run changed meanwhile and has to be scanned again.
  bool try_step(size_t newest) {
    std::optional<AverageResult> result;
    candidates_ = {newest};
    try {
      const ContextScope scope(caching_in(downloads_));
      if (is_new(run_.members[newest])) result = take_step(newest);
    } catch (const Error& error) {
      // The error may come from bytes that were damaged on the way, which must not be used again.
      drop_downloads_except({});
      folder_.file().roll_back();
      if (is_no_fault_of_the_file(error)) throw;
      if (is_caused_by_bad_input(error)) return false;
      // The first checkpoints of a run often have no metric yet.
      if (error.kind() != ErrorKind::selection || !uses_metric(selection_)) throw;
      warn(Code::no_average, error.what());
    }
    if (result) announce(*result);
    return true;
  }

  // Makes room in the cache for the next checkpoint. A TensorFlow checkpoint's path is only the
  // prefix of its files' names, which is why a dot may follow.
  void drop_downloads_except(std::span<const size_t> members) {
    downloads_->keep_only([&](const std::string& url) {
      return std::ranges::any_of(members, [&](size_t i) {
        const std::string& path = run_.members[i].path.native();
        return url == path || url.starts_with(path + '/') || url.starts_with(path + '.');
      });
    });
  }

  AverageResult take_step(size_t index) {
    const Member& newest = run_.members[index];
    Diagnostics found;
    const Tracked entered = enter_checkpoint(index, found);
    warn_of_problems(entered.modified);
    if (const std::vector<std::string>& lacking = watched_.lacking_files(newest);
        !lacking.empty()) {
      found.add(
          Code::files_lacking,
          "{} lacks {}, which the checkpoint before it has. If that upload is still going on, "
          "choose a longer --poll",
          quote(base_name(newest.path)), quote_some(lacking));
    }
    find_candidates(index);
    Run so_far{.label = run_.label,
               .profile = run_.profile,
               .doubts = run_.doubts,
               .scores_are_elsewhere = run_.scores_are_elsewhere};
    for (const size_t i : candidates_) so_far.members.push_back(run_.members[i]);

    Step step{.choice = choose_from(so_far, selection_, watched_.cache()),
              .position = position_of(newest),
              .stem = fmt::format(
                  "averaged_checkpoint{}_{}", newest.epoch().value_or(0),
                  newest.offset == Name::kEndOfEpoch ? position_of(newest).epoch : newest.offset)};
    std::vector<size_t> chosen;
    for (const size_t i : candidates_) {
      if (std::ranges::count(step.choice.inputs, run_.members[i].path, &Choice::Input::path) == 0)
        continue;
      step.inputs.push_back(&watched_.on_disk_of(run_.members[i]));
      chosen.push_back(i);
      // The selection saw only the candidates, so it may not know the step before the oldest.
      const auto input =
          std::ranges::find(step.choice.inputs, run_.members[i].path, &Choice::Input::path);
      if (i > 0) input->step_before = run_.members[i - 1].step;
      // The trainer may have deleted the checkpoint that came just before.
      if (const Tracked* record = weighs_by_step() ? record_of(run_.members[i]) : nullptr) {
        input->step_before = std::max(input->step_before, record->step_before);
      }
    }
    if (takes_the_newest()) {
      warn_of_gaps(entered, so_far, found);
      check_window(entered, chosen.size(), ring_.window, found);
    }
    step.choice.diagnostics.add(found);
    drop_downloads_except(chosen);
    AverageResult result = folder_.save_average(step);
    // A checkpoint that is not among the best now never will be.
    if (selection_.best && !selection_.until_best && selection_.min_gap == 0) shortlist_ = chosen;
    return result;
  }

  Tracked enter_checkpoint(size_t index, Diagnostics& found) {
    const Member& member = run_.members[index];
    if (const Tracked* record = record_of(member)) return *record;
    CheckpointOnDisk& on_disk = watched_.on_disk_of(member);
    const Position position = position_of(member);
    std::optional<Resumption> resumption =
        find_resumption(folder_.state(), on_disk, position, ring_.average.run);
    if (resumption) {
      add_unseen_leftovers(index, *resumption);
      found.add(resumption->warning(member.path));
      folder_.file().apply([resumption](RingState& state) { resumption->apply_to(state); });
    }
    Tracked item = on_disk.describe();
    item.position = position;
    item.number =
        std::max(next_number(folder_.state(), position), resumption ? resumption->number : 0);
    const Tracked* before =
        newest_before(folder_.state(), {position.epoch, std::numeric_limits<int64_t>::min()});
    if (before != nullptr && weighs_by_step()) item.step_before = before->position.epoch;
    folder_.file().apply([item](RingState& state) { enter(state.checkpoints, item); });
    return item;
  }

  // Adds to `resumption` any later checkpoints that the abandoned training saved while no `watch`
  // was running.
  void add_unseen_leftovers(size_t resumed, Resumption& resumption) {
    const int64_t resumed_at = watched_.on_disk_of(run_.members[resumed]).modified();
    for (const Member& later : run_.members | std::views::drop(resumed + 1)) {
      CheckpointOnDisk& on_disk = watched_.on_disk_of(later);
      if (on_disk.modified() >= resumed_at || record_of(later) != nullptr) continue;
      Tracked& item = resumption.checkpoints.emplace_back(on_disk.describe());
      item.position = position_of(later);
      folder_.file().apply([item](RingState& state) { enter(state.checkpoints, item); });
    }
  }

  [[nodiscard]] bool weighs_by_step() const {
    return folder_.recipe().weighing.rule.needs_previous_step();
  }

  [[nodiscard]] bool takes_the_newest() const {
    return selection_.last && !uses_metric(selection_) && selection_.min_gap == 0;
  }

  // Sets `candidates_` to only those members that the selection could choose, so that the cost of a
  // step does not grow with the run's length.
  void find_candidates(size_t newest) {
    candidates_.clear();
    int64_t reached = 0;
    std::optional<int64_t> spaced_from;
    for (const size_t i : std::views::reverse(shortlist_)) {
      const Member& member = run_.members[i];
      if (selection_.last && !uses_metric(selection_) && reached == *selection_.last) break;
      const Tracked* record = record_of(member);
      if (i != newest && record != nullptr && !record->is_live()) continue;
      candidates_.push_back(i);
      if (spaced_from && *spaced_from - member.step.value_or(0) < selection_.min_gap) continue;
      spaced_from = member.step.value_or(0);
      ++reached;
    }
    std::ranges::reverse(candidates_);
  }

  // Warns of each checkpoint that belongs in the window but is gone. Counting the inputs is not
  // enough: if the trainer also keeps its best checkpoint, that older one fills the window.
  void warn_of_gaps(const Tracked& newest, const Run& so_far, Diagnostics& found) {
    std::set<const Tracked*> present;
    for (const Member& member : so_far.members) present.insert(record_of(member));
    int64_t count = 0;
    for (const Tracked& item : std::views::reverse(folder_.state().checkpoints)) {
      if (item.position > newest.position) continue;
      if (!item.is_live() || ++count > ring_.window) break;
      if (present.contains(&item)) continue;
      found.add(Code::input_left_out, "{} was deleted or overwritten, so it is left out",
                quote(base_name(item.path)));
    }
  }

  // Returns whether a deleted, rewritten or damaged checkpoint accounts for `error`. A damaged
  // checkpoint is left out from then on, with a warning.
  bool is_caused_by_bad_input(const Error& error) {
    for (const Member& member : run_.members) {
      if (error.kind() != ErrorKind::strict && !watched_.on_disk_of(member).is_still_current())
        return true;
    }
    if (error.kind() != ErrorKind::corrupt) return false;
    for (const size_t i : std::views::reverse(candidates_)) {
      const Member& member = run_.members[i];
      if (const std::optional<std::string> damage = watched_.on_disk_of(member).find_damage()) {
        watched_.leave_out(member, *damage);
        warn(Code::input_left_out, "left out: " + *damage);
        return true;
      }
    }
    return false;
  }

  // Warns of unreadable checkpoints that were written before `older_than`. A file that is older
  // than a complete checkpoint cannot still be in the middle of being written.
  void warn_of_problems(int64_t older_than) {
    for (const std::string& problem : watched_.problems(older_than)) {
      warn(Code::input_left_out, "left out: " + problem);
    }
  }

  // Calls `on_average` for each average that was published but, because of a kill or an outage, not
  // announced.
  void announce_missed_averages() {
    for (const Tracked& average : std::vector(folder_.state().averages)) {
      if (average.status != Tracked::Status::unannounced) continue;
      announce({.output = ring_.save_dir / average.path.filename()});
    }
  }

  void announce(const AverageResult& result) {
    if (options_.on_average) options_.on_average(result);
    folder_.mark_announced(result.output);
  }

  void warn(Code code, const std::string& message) {
    Diagnostics found;
    found.add(code, "{}", message);
    emit_once(*found.begin());
  }

  // Passes a diagnostic to the callbacks, only once however many polls raise it.
  void emit_once(const Diagnostic& raised) {
    if (!emitted_.insert(raised.message).second) return;
    Diagnostics found;
    found.add(raised);
    const Diagnostic diagnostic = found.allowing(ring_.average.run.allow).front();
    if (ring_.average.run.strict) refuse_warnings({diagnostic});
    if (options_.on_diagnostic) options_.on_diagnostic(diagnostic);
    if (options_.on_warning && diagnostic.severity == Severity::warning) {
      options_.on_warning(diagnostic.message);
    }
  }

  void sleep() const {
    const Seconds nap(std::min(options_.poll_seconds, 0.02));
    const auto start = Clock::now();
    do {
      check_interrupt(ring_.average.run);
      std::this_thread::sleep_for(nap);
    } while (Seconds(Clock::now() - start).count() < options_.poll_seconds);
  }

  Location path_;
  const WatchOptions& options_;
  const RingOptions& ring_;
  const Selection& selection_;
  SaveFolder folder_;
  WatchedRun watched_;
  std::shared_ptr<DownloadCache> downloads_;
  Run run_;
  bool has_reached_run_ = false;
  bool was_cut_off_ = false;
  std::optional<Error> scan_error_;  // Why the last poll found no run.
  std::vector<size_t> shortlist_;    // Indexes of the members that an average could still take.
  std::vector<size_t> candidates_;   // Indexes of the members that the current step chooses from.
  std::set<std::string> emitted_;
};

}  // namespace

void watch(const Location& run, const WatchOptions& options) {
  const StoreScope scope(options.ring.average.run);
  RingOptions ring = options.ring;
  Selection& selection = ring.average.selection;
  if (!selection.best) selection.last = ring.window;
  selection.allow_fewer = true;
  if (ring.window < 1) selection.last.reset();  // So that the error names --window.
  Recipe recipe = resolve(ring);
  if (ring.prune_inputs) fail(ErrorKind::usage, "watch never deletes a trainer's checkpoints");
  if (ring.resumed_from) fail(ErrorKind::usage, "watch finds by itself where a training resumed");
  Watcher(run, options, ring, std::move(recipe)).run();
}

}  // namespace ckavg
