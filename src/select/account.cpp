#include "select/account.h"

#include <algorithm>

#include "base/text.h"
#include "select/name_fields.h"

namespace ckavg {
namespace {

using MemberPointers = std::vector<const Member*>;

// Returns the first step at which the two checkpoints' training logs differ, if there is one.
std::optional<int64_t> first_divergent_step(const Facts& a, const Facts& b) {
  for (const auto& [step, logged] : a.history) {
    const auto other = b.history.find(step);
    if (other != b.history.end() && other->second != logged) return step;
  }
  return std::nullopt;
}

class RunAuditor {
 public:
  RunAuditor(const Run& run, const MemberPointers& chosen, const std::optional<Ranking>& ranking,
             CheckpointCache& cache)
      : run_(run), chosen_(chosen), ranking_(ranking), cache_(cache) {}

  // Warns if two adjacent checkpoints seem to come from different trainings.
  void check_neighbours(const Member& older, const Member& newer) {
    if (older.folder != newer.folder || older.problem || newer.problem) return;
    const auto warn = [&](const std::string& evidence) {
      found.add(
          Code::two_trainings,
          "{} and {} seem to be from two trainings in {}: {}. Choose with --until or --pattern, or "
          "list the checkpoints",
          quote(older.text), quote(newer.text), run_.label, evidence);
    };
    if (newer.is_disputed) {
      found.add(
          Code::same_step,
          "{} and {} are at the same point of training, but have different weights. Are there two "
          "trainings in {}?",
          quote(older.text), quote(newer.text), run_.label);
    } else if (const std::optional<int64_t> step = first_divergent_step(older.facts, newer.facts)) {
      warn(fmt::format("their logs differ at step {}", *step));
    } else if (older.is_written_late && older.facts.settings != newer.facts.settings) {
      warn("the first was written last, and with other settings");
    } else if (older.is_written_late && cache_.compare(older, newer) >= Likeness::unrelated) {
      warn("the first was written last, and their weights have nothing in common");
    }
  }

  // Accounts for a stray: a checkpoint that is neither among the run's ordered members nor a copy
  // of a member.
  void check_stray(const Member& stray) {
    if (std::ranges::count(chosen_, &stray) > 0) return;
    if (stray.problem) {
      // Any other kind of error means that the file belongs to some other program.
      const bool is_damaged =
          stray.problem->kind() == ErrorKind::corrupt || stray.problem->kind() == ErrorKind::io;
      if (is_damaged && !is_older(stray)) {
        // If the framework was recognised from the stray's other files, and the name has a word
        // such as "best", the stray is surely one of the run's checkpoints, with damaged weights.
        if (stray.facts.profile != nullptr && split_name(stray.text).has_marker_word)
          throw Error(*stray.problem);
        found.add(Code::input_left_out, "passed over what might have been chosen: {}",
                  stray.problem->what());
      } else {
        passed_over_.push_back(stray.text);
      }
    } else if (ranking_ ? is_worse(stray) : is_older(stray) || is_foreign(stray)) {
      passed_over_.push_back(stray.text);
    } else {
      doubtful_.push_back(stray.text);
    }
  }

  // Warns if the oldest chosen checkpoint is named "best" and is far older than the others. A
  // script may keep only its newest few checkpoints, plus a "best.pt" from long before.
  void warn_if_best_is_stale() {
    const Member& oldest = *chosen_.back();
    const auto has_step = [](const Member* member) { return member->step.has_value(); };
    if (chosen_.size() < 2 || !oldest.name.says_best || !std::ranges::all_of(chosen_, has_step))
      return;
    const auto gap_before = [&](size_t i) {
      return static_cast<double>(chosen_[i]->step.value_or(0)) -
             static_cast<double>(chosen_[i + 1]->step.value_or(0));
    };
    const size_t last = chosen_.size() - 2;
    double usual = last == 0 ? std::max(1.0, static_cast<double>(oldest.step.value_or(0)) / 3) : 0;
    for (size_t i = 0; i < last; ++i) usual = std::max(usual, gap_before(i));
    if (gap_before(last) <= 3 * std::max(usual, 1.0)) return;
    found.add(
        Code::old_checkpoint,
        "{} is from step {}, long before {} at step {}, and is taken only because the run has "
        "nothing between them. To leave it out, use --last {}",
        quote(oldest.text), oldest.step.value_or(0), quote(chosen_[last]->text),
        chosen_[last]->step.value_or(0), chosen_.size() - 1);
  }

  void finish() {
    if (!passed_over_.empty()) {
      found.add(Code::passed_over, "passed over what is not one of the series: {}",
                quote_some(passed_over_, 5));
    }
    if (doubtful_.empty()) return;
    found.add(
        Code::unplaced_checkpoint,
        "passed over {}, which may be {} than what was chosen, but cannot be placed in the series. "
        "To take it, list the checkpoints",
        quote_some(doubtful_, 5), ranking_ ? "better" : "newer");
  }

  Diagnostics found;

 private:
  [[nodiscard]] bool is_older(const Member& stray) const {
    return !ranking_ && compare_progress(stray, *chosen_.back()) < 0;
  }

  [[nodiscard]] bool is_worse(const Member& stray) const {
    return ranking_->merit(stray) <= ranking_->merit(*chosen_.back());
  }

  // Returns whether `stray` is from another training: it has no step or epoch, and its weights are
  // unrelated to those of the first chosen checkpoint.
  [[nodiscard]] bool is_foreign(const Member& stray) const {
    const bool has_step = stray.name.step || stray.epoch() || stray.facts.step;
    return !has_step && cache_.compare(*chosen_.front(), stray) == Likeness::unrelated;
  }

  const Run& run_;
  const MemberPointers& chosen_;  // The newest or the best first.
  const std::optional<Ranking>& ranking_;
  CheckpointCache& cache_;
  std::vector<std::string> passed_over_;
  std::vector<std::string> doubtful_;
};

}  // namespace

Diagnostics account_for_run(const Run& run, const MemberPointers& chosen,
                            const Selection& selection, const std::optional<Ranking>& ranking,
                            CheckpointCache& cache) {
  RunAuditor auditor(run, chosen, ranking, cache);
  if (!ranking) auditor.found.add(run.doubts);
  for (size_t i = 1; i < run.members.size(); ++i) {
    if (selection.until && run.members[i].step > selection.until) break;
    auditor.check_neighbours(run.members[i - 1], run.members[i]);
  }
  for (const Member* member : chosen) check_complete(member->path, *run.profile, auditor.found);
  for (const std::vector<Member>* list : {&run.unplaced, &run.outsiders}) {
    for (const Member& stray : *list) auditor.check_stray(stray);
  }
  if (selection.last && !selection.until_best) auditor.warn_if_best_is_stale();
  auditor.finish();
  return auditor.found;
}

void check_complete(const std::filesystem::path& checkpoint, const Profile& profile,
                    Diagnostics& found) {
  const std::string missing =
      profile.missing_part != nullptr ? profile.missing_part(checkpoint) : "";
  if (missing.empty()) return;
  found.add(
      Code::unfinished_save,
      "{} lacks {}, so its save did not finish, and its other files may be cut short. Leave it out "
      "with --until",
      quote(checkpoint.native()), missing);
}

}  // namespace ckavg
