#include "select/run_order.h"

#include <algorithm>
#include <list>
#include <ranges>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

bool is_comparable(const Member& a, const Member& b) {
  return compare_progress(a, b) != std::partial_ordering::unordered;
}

[[noreturn]] void refuse_restart(const Member& earlier, const Member& later, const Run& run) {
  fail(ErrorKind::selection,
       "there are two interleaved series in {}: {} is at step {}, but the earlier epoch {} is at "
       "step {}\n  Was training restarted here? Choose with --pattern, or list the checkpoints",
       run.label, quote(later.text), later.facts.step.value_or(0), quote(earlier.text),
       earlier.facts.step.value_or(0));
}

// If stored progress contradicts the names, discards the names' numbers, since stored values are
// better evidence. An unlabelled number may be a slot that is reused in rotation, which needs no
// warning. A number labelled as a step or an epoch should have been right, and gets a warning or an
// error.
void settle_contradiction(Chain& chain, Run& run) {
  const auto earlier = find_contradiction(chain);
  if (earlier == chain.end()) return;
  const Member& later = *std::next(earlier);
  if (earlier->name.epoch && earlier->facts.step > later.facts.step && later.facts.step) {
    refuse_restart(*earlier, later, run);
  }
  if (!earlier->name.count || (!later.facts.step && !later.facts.epoch && !later.facts.saved_at)) {
    run.doubts.add(
        Code::uncertain_order,
        "{} stores an earlier point of training than {}, contrary to their names. They are put "
        "in order by what they store",
        quote(later.text), quote(earlier->text));
  }
  for (Member& member : chain) {
    member.name = {.suffix = member.name.suffix, .metrics = member.name.metrics};
  }
}

// Returns whether the stored progress rises with the unlabelled numbers in the names.
bool is_confirmed(const Chain& chain) {
  const auto is_unconfirmed = [](const Member& a, const Member& b) {
    return !a.facts.step || !(a.facts.step < b.facts.step || a.facts.epoch < b.facts.epoch);
  };
  return chain.front().name.count &&
         std::ranges::adjacent_find(chain, is_unconfirmed) == chain.end();
}

class Sorter {
 public:
  Sorter(Run& run, CheckpointCache& cache) : run_(run), cache_(cache) {}

  void add(Chain chain) {
    if (sorted_.empty()) {
      std::ranges::move(chain, std::back_inserter(sorted_));
      return;
    }
    // Insert from newest to oldest. Each member belongs before the last one inserted, so the search
    // resumes there.
    auto limit = sorted_.end();
    for (Member& member : std::views::reverse(chain)) {
      if (const auto place = find_place(member, limit)) {
        limit = sorted_.insert(*place, std::move(member));
      } else if (chain.size() == 1 || member.name.says_best) {
        run_.unplaced.push_back(std::move(member));
      } else {
        refuse(member);
      }
    }
  }

  void add_unnumbered(Member member) {
    const bool can_begin = sorted_.empty() && (member.facts.step || member.facts.epoch ||
                                               member.facts.saved_at || member.counter);
    if (const auto place = can_begin ? sorted_.end() : find_place(member, sorted_.end())) {
      sorted_.insert(*place, std::move(member));
    } else {
      run_.unplaced.push_back(std::move(member));
    }
  }

  // Returns the sorted members, with copies merged. A copy is adjacent to its original or, if the
  // run counts only epochs, somewhere among the same epoch's members.
  std::vector<Member> finish() && {
    std::vector<Member> merged;
    for (Member& member : sorted_) {
      if (!merge_if_copy(merged, member)) merged.push_back(std::move(member));
    }
    return merged;
  }

 private:
  using Place = std::list<Member>::iterator;

  // Returns the position after the last member before `limit` that is not newer than `member`, or
  // nullopt if `member` cannot be placed. A member that cannot be compared, as when it does not
  // open, stays on the newer side.
  std::optional<Place> find_place(const Member& member, Place limit) {
    for (auto place = limit; place != sorted_.begin(); --place) {
      if (compare_progress(*std::prev(place), member) <= 0) return place;
    }
    const auto is_other = [&](const Member& other) {
      return (!member.is_numbered() || other.name.scheme != member.name.scheme ||
              other.folder != member.folder) &&
             is_comparable(other, member);
    };
    return std::ranges::any_of(sorted_, is_other) ? std::optional(sorted_.begin()) : std::nullopt;
  }

  [[noreturn]] void refuse(const Member& member) const {
    for (const Member* culprit : {&member, &sorted_.back()}) {
      if (culprit->problem) throw Error(*culprit->problem);
    }
    fail(ErrorKind::selection,
         "there are 2 series of checkpoints in {}, and nothing says whether {} or {} is the "
         "newer\n  Choose one with --pattern, or list the checkpoints",
         run_.label, quote(member.text), quote(sorted_.back().text));
  }

  bool merge_if_copy(std::vector<Member>& merged, Member& member) {
    for (Member& other : std::views::reverse(merged)) {
      const bool is_tie = compare_progress(other, member) == 0;
      const bool is_neighbour = &other == &merged.back();
      if (!is_tie && !is_neighbour) break;
      if (other.folder != member.folder) continue;
      if (is_tie && (other.problem || member.problem)) {
        keep_the_readable_one(other, member);
        return true;
      }
      // An epoch in a name may be one more than the stored one, so a copy can be off by a place.
      const bool may_be_copy = is_tie || !other.is_numbered() || !member.is_numbered();
      if (may_be_copy && cache_.compare(other, member) == Likeness::same) {
        keep_the_numbered_one(other, member);
        return true;
      }
      member.is_disputed = member.is_disputed || is_tie;
    }
    return false;
  }

  void keep_the_readable_one(Member& kept, Member& other) {
    if (kept.problem && !other.problem) std::swap(kept, other);
    run_.diagnostics.add(Code::input_left_out,
                         "{} stands in for an unreadable checkpoint at the same step: {}",
                         quote(kept.text), other.problem->what());
  }

  void keep_the_numbered_one(Member& kept, Member& copy) {
    if (!kept.is_numbered() && copy.is_numbered()) std::swap(kept, copy);
    absorb_copy(kept, copy);
    if (!run_.profile->is_known())
      run_.pass_over(copy, "copies of a checkpoint that is counted once");
  }

  Run& run_;
  CheckpointCache& cache_;
  std::list<Member> sorted_;
};

using Scale = std::optional<int64_t> (*)(const Member&);

std::optional<int64_t> named_step(const Member& member) {
  return member.name.step ? member.name.step : member.name.count;
}

// Whether every member has a number on this scale, and the numbers rise with the order.
bool fits(const std::vector<Member>& members, Scale scale) {
  const auto is_out_of_step = [&](const Member& a, const Member& b) {
    return scale(a) > scale(b) || (scale(a) == scale(b) && compare_progress(a, b) < 0);
  };
  return std::ranges::all_of(members,
                             [&](const Member& member) { return scale(member).has_value(); }) &&
         std::ranges::adjacent_find(members, is_out_of_step) == members.end();
}

// Sets each `Member::step`, which --until and --min-gap count, and which the result reports.
void assign_steps(std::vector<Member>& members) {
  const Scale named = [](const Member& m) { return named_step(m) ? named_step(m) : m.facts.step; };
  const Scale stored = [](const Member& m) { return m.facts.step; };
  const Scale counted = [](const Member& m) { return m.is_numbered() ? std::nullopt : m.counter; };
  for (const Scale scale : {named, stored, counted}) {
    if (!fits(members, scale)) continue;
    for (Member& member : members) {
      member.step = scale(member);
      member.offset = member.name.offset;
    }
    return;
  }
  const bool by_epoch =
      std::ranges::all_of(members, [](const Member& member) { return member.epoch().has_value(); });
  int64_t last = 0;
  for (Member& member : members) {
    const std::optional<int64_t> number = by_epoch ? member.epoch() : named_step(member);
    member.step = last = number.value_or(member.name.epoch.value_or(last));
    member.offset = by_epoch ? named_step(member).value_or(member.name.offset) : member.name.offset;
    // Only the time distinguishes the saves within one epoch. Clamping keeps a corrupt time from
    // overflowing.
    if (const std::optional<double> time = member.facts.saved_at) {
      member.offset = static_cast<int64_t>(std::clamp(*time, 0.0, 1e12) * 1000);
    }
  }
}

// Warns or throws if the stored steps suggest a restart. A script may count steps within each
// epoch, but they would then go back at every new epoch, and not just at some.
void check_stored_steps(Run& run) {
  const Member* fell = nullptr;
  bool rose = false;
  for (size_t i = 1; i < run.members.size(); ++i) {
    const Member& before = run.members[i - 1];
    const Member& after = run.members[i];
    if (!before.facts.step || !after.facts.step || before.folder != after.folder) continue;
    if (run.profile->is_known() && before.name.epoch > after.name.epoch && after.name.epoch) {
      refuse_restart(after, before, run);
    }
    if (before.facts.epoch >= after.facts.epoch) continue;
    if (after.facts.step < before.facts.step) fell = &after;
    rose = rose || after.facts.step > before.facts.step;
  }
  if (fell != nullptr && rose) {
    run.doubts.add(
        Code::uncertain_order,
        "the stored steps go back at {}, though the epochs go on. Was training restarted here?",
        quote(fell->text));
  }
}

}  // namespace

Chain::const_iterator find_contradiction(const Chain& chain) {
  return std::ranges::adjacent_find(chain, [](const Member& a, const Member& b) {
    return a.name.order < b.name.order && compare_stored(a, b) > 0;
  });
}

void put_in_order(std::vector<Chain> chains, std::vector<Member> unnumbered, Run& run,
                  CheckpointCache& cache) {
  Sorter sorter(run, cache);
  for (Chain& chain : chains) {
    if (chain.empty()) continue;
    settle_contradiction(chain, run);
    if (!chain.front().is_numbered()) {
      std::ranges::move(chain, std::back_inserter(unnumbered));
      continue;
    }
    if (!chain.front().name.doubt.empty() && !is_confirmed(chain)) {
      run.doubts.add(Code::uncertain_order,
                     "the order of {} and those named like it is a guess: {}. Say which number is "
                     "the step with --pattern",
                     quote(chain.back().text), chain.front().name.doubt);
    }
    sorter.add(std::move(chain));
  }
  for (Member& member : unnumbered) sorter.add_unnumbered(std::move(member));
  run.members = std::move(sorter).finish();
  check_stored_steps(run);
  assign_steps(run.members);
}

}  // namespace ckavg
