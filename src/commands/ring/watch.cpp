#include <algorithm>
#include <chrono>
#include <map>
#include <ranges>
#include <set>
#include <thread>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/ring.h"
#include "commands/ring/save_folder.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "publish/on_disk.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// It polls, since a network filesystem tells no one of another machine's writes.
class Watcher {
 public:
  Watcher(fs::path run, const WatchOptions& options, const RingOptions& ring)
      : run_(std::move(run)), options_(options), ring_(ring), folder_(ring, "watch", [&] {
          fail(ErrorKind::io, "another ckavg is using {}", quote(ring.save_dir.native()));
        }) {
    examiner_.is_ready = [this](const Member& member, const Profile& profile) {
      return is_complete(member.path, profile);
    };
  }

  void run() {
    for (const Tracked& average : std::vector(folder_.state().averages)) {
      if (average.status != Tracked::Status::unannounced) continue;
      announce({.output = ring_.save_dir / average.path.filename()});
    }
    for (auto last_change = Clock::now();; sleep()) {
      changed_ = false;
      if (is_folder(run_)) poll();
      if (changed_) {
        last_change = Clock::now();
      } else if (options_.idle_exit_seconds &&
                 Seconds(Clock::now() - last_change).count() >= *options_.idle_exit_seconds) {
        break;
      }
    }
    if (!is_folder(run_)) fail(ErrorKind::io, "the run {} is not a folder", quote(run_.native()));
    warn_of_problems(std::numeric_limits<int64_t>::max());
  }

 private:
  // What is known of one name in the run, for as long as its stamp stays the same.
  struct File {
    std::optional<Stamp> stamp;
    bool is_complete = false;
    std::string fingerprint;
    std::string problem;
    bool damaged = false;  // Or else the problem may pass, and it is tried again.
    bool done = false;
  };

  // A checkpoint counts once it has stood still for one poll, and opens.
  bool is_complete(const fs::path& path, const Profile& profile) {
    File& file = files_[path];
    if (const std::optional<Stamp> stamp = stamp_of(path); stamp != file.stamp) {
      file = {.stamp = stamp};
      examiner_.forget(path);
      changed_ = true;
    } else if (stamp && !file.is_complete && !file.damaged) {
      try {
        read_facts(path, open_checkpoint(path)->metadata);
        if (profile.missing_part == nullptr || profile.missing_part(path).empty()) {
          file.problem.clear();
          file.fingerprint = fingerprint_of(path);
          file.is_complete = true;
        }
      } catch (const Error& error) {
        file.problem = error.what();
        file.damaged = error.kind() != ErrorKind::io;
      }
    }
    return file.is_complete;
  }

  // Each checkpoint gets an average, so all are needed, and not only the newest few.
  [[nodiscard]] Selection whole_run() const {
    Selection selection = ring_.average.selection;
    selection.last.reset();
    return selection;
  }

  void poll() {
    Run run;
    try {
      run = scan_run({run_}, whole_run(), examiner_);
    } catch (const Error& error) {
      // A file that the trainer deletes or rewrites during the scan is seen again at the next poll.
      const auto has_changed = [](const auto& item) {
        return stamp_of(item.first) != item.second.stamp;
      };
      if (error.kind() != ErrorKind::io || std::ranges::none_of(files_, has_changed)) throw;
      std::erase_if(files_, [](const auto& item) { return !stamp_of(item.first); });
      changed_ = true;
    }
    for (const Member& member : run.members) {
      File& file = files_[member.path];
      if (file.done || !file.is_complete) continue;
      if (!was_averaged(member) && !average_at(run, member)) return;
      file.done = true;
    }
  }

  [[nodiscard]] static Position position_of(const Member& member) {
    return {member.step.value_or(0), member.offset};
  }

  // A "best" or "last" copy stands in for a numbered file that is gone, and is then nothing new.
  [[nodiscard]] bool was_averaged(const Member& member) const {
    const Position position = position_of(member);
    const RingState& state = folder_.state();
    const auto at_or_after = [&](const Tracked& average) {
      return average.status != Tracked::Status::abandoned && average.position >= position;
    };
    const Tracked* record = record_of(member);
    if (record != nullptr && record->status != Tracked::Status::current) return true;
    return (record != nullptr || !member.is_numbered()) &&
           std::ranges::any_of(state.averages, at_or_after);
  }

  [[nodiscard]] const Tracked* record_of(const Member& member) const {
    const auto& checkpoints = folder_.state().checkpoints;
    const auto found = std::ranges::find_if(checkpoints, [&](const Tracked& item) {
      return item.fingerprint == files_.at(member.path).fingerprint &&
             item.position == position_of(member);
    });
    return found == checkpoints.end() ? nullptr : &*found;
  }

  // False if the run changed under it, so that it has to be scanned again.
  bool average_at(const Run& run, const Member& newest) {
    const Selection& selection = ring_.average.selection;
    if (selection.until && newest.step > selection.until) return true;
    changed_ = true;
    warn_of_problems(files_.at(newest.path).stamp.value_or(Stamp()).modified);
    Run so_far{.label = run.label, .profile = run.profile, .doubts = run.doubts};
    try {
      folder_.append({newest.path}, position_of(newest));
      for (const Member& member : run.members) {
        const Tracked* record = record_of(member);
        const bool abandoned = record != nullptr && record->status != Tracked::Status::current;
        if (&member <= &newest && !abandoned) so_far.members.push_back(member);
      }
      const std::string stem = fmt::format(
          "averaged_checkpoint{}_{}", newest.epoch().value_or(0),
          newest.offset == Name::kEndOfEpoch ? position_of(newest).epoch : newest.offset);
      announce(folder_.save_average(choose_from(so_far, selection, examiner_), position_of(newest),
                                    stem, Tracked::Status::unannounced));
      return true;
    } catch (const Error& error) {
      folder_.roll_back();
      if (error.kind() == ErrorKind::interrupted) throw;
      if (explain_failure(so_far, newest, error)) return false;
      // The first checkpoints of a run often have no metric yet.
      if (error.kind() != ErrorKind::selection || !(selection.best || selection.until_best)) throw;
      warn(Code::no_average, error.what());
      return true;
    }
  }

  // Whether a checkpoint that is gone, rewritten or damaged accounts for the failure.
  bool explain_failure(const Run& run, const Member& newest, const Error& error) {
    const auto has_changed = [&](const Member& member) {
      return stamp_of(member.path) != files_.at(member.path).stamp;
    };
    if (has_changed(newest) || std::ranges::any_of(run.members, has_changed)) return true;
    if (error.kind() != ErrorKind::corrupt) return false;
    for (const Member& member : std::views::reverse(run.members)) {
      if (const std::optional<std::string> damage = find_damage(member.path, ring_.average.run)) {
        File& file = files_.at(member.path);
        file = {.stamp = file.stamp, .problem = *damage, .damaged = true};
        warn(Code::input_left_out, "left out: " + *damage);
        return true;
      }
    }
    return false;
  }

  // A file that is older than a complete checkpoint is no longer being written.
  void warn_of_problems(int64_t older_than) {
    for (const auto& [path, file] : files_) {
      const std::optional<Stamp> now = file.problem.empty() ? std::nullopt : stamp_of(path);
      if (now && now->modified < older_than)
        warn(Code::input_left_out, "left out: " + file.problem);
    }
  }

  void announce(const AverageResult& result) {
    if (options_.on_average) options_.on_average(result);
    folder_.mark_announced(result.output);
  }

  void warn(Code code, const std::string& message) {
    if (!warned_.insert(message).second) return;
    Diagnostics found;
    found.add(code, "{}", message);
    const Diagnostic diagnostic = found.allowing(ring_.average.run.allow).front();
    if (ring_.average.run.strict) refuse_warnings({diagnostic});
    if (options_.on_diagnostic) options_.on_diagnostic(diagnostic);
    if (options_.on_warning && diagnostic.severity == Severity::warning) {
      options_.on_warning(message);
    }
  }

  void sleep() const {
    const auto start = Clock::now();
    do {
      check_interrupt(ring_.average.run);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    } while (Seconds(Clock::now() - start).count() < options_.poll_seconds);
  }

  fs::path run_;
  const WatchOptions& options_;
  const RingOptions& ring_;
  SaveFolder folder_;
  Examiner examiner_;
  std::map<fs::path, File> files_;
  std::set<std::string> warned_;
  bool changed_ = false;
};

}  // namespace

void watch(const fs::path& run, const WatchOptions& options) {
  RingOptions ring = options.ring;
  Selection& selection = ring.average.selection;
  if (!selection.best) selection.last = ring.window;
  selection.allow_fewer = true;
  if (ring.window < 1) selection.last.reset();  // So that the error names --window.
  check_options(ring);
  if (ring.prune_inputs) fail(ErrorKind::usage, "watch never deletes a trainer's checkpoints");
  Watcher(run, options, ring).run();
}

}  // namespace ckavg
