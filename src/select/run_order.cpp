#include "select/run_order.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "base/text.h"
#include "io/input_file.h"

namespace ckavg {
namespace {

using Kind = Name::Kind;

bool is_copy(const Member& member) { return member.name.kind == Kind::copy; }

class Sorter {
 public:
  explicit Sorter(Roll& roll) : roll_(roll) {}

  void run() && {
    keep_one_series();
    order();
    merge_repeats();
  }

 private:
  void keep_one_series() {
    std::map<std::string, std::vector<std::string>> series;
    for (const Member& member : roll_.members) {
      if (!is_copy(member)) series[member.name.series].push_back(base_name(member.path));
    }
    // One file with a number in its name, beside a real series, is a stray such as "init_v2.pt".
    const auto is_lone = [&](const Member& member) {
      return member.name.kind == Kind::guessed && series.at(member.name.series).size() == 1;
    };
    if (std::ranges::any_of(roll_.members,
                            [&](const auto& m) { return !is_copy(m) && !is_lone(m); })) {
      for (const Member& member : roll_.remove_if(is_lone, "what is not one of the series")) {
        series.erase(member.name.series);
      }
    }
    if (series.size() < 2) return;
    std::string shown;
    for (auto next = series.begin(); next != series.end() && shown.size() < 500; ++next) {
      shown += "\n  " + quote_some(next->second);
    }
    fail(ErrorKind::selection,
         "there are {} series of checkpoints in {}:{}\n  Choose one with --pattern, or list the "
         "checkpoints",
         series.size(), roll_.label, shown);
  }

  // A guessed scheme's stored "step" could count anything, so there the name is trusted first.
  static std::optional<int64_t> known_step(const Member& member) {
    return member.name.step ? member.name.step : member.facts.step;
  }

  static std::optional<int64_t> known_epoch(const Member& member) {
    return member.name.epoch ? member.name.epoch : member.facts.epoch;
  }

  [[nodiscard]] bool all_have(std::optional<int64_t> (*number)(const Member&)) const {
    const bool only_copies = std::ranges::all_of(roll_.members, is_copy);
    return std::ranges::all_of(roll_.members, [&](const Member& member) {
      return number(member) || (is_copy(member) && (!only_copies || member.problem));
    });
  }

  // Steps that stand still while the epochs go on are no count of progress.
  [[nodiscard]] bool steps_advance() const {
    std::map<std::optional<int64_t>, int64_t> epochs;
    return std::ranges::all_of(roll_.members, [&](const Member& member) {
      const std::optional<int64_t>& epoch = member.name.epoch;
      return !epoch || epochs.emplace(known_step(member), *epoch).first->second == *epoch;
    });
  }

  void order() {
    by_step_ = all_have(known_step) && steps_advance();
    if (!by_step_ && !all_have(known_epoch)) fail_to_order();
    const auto number = by_step_ ? known_step : known_epoch;
    roll_.remove_if([&](const Member& member) { return !number(member); },
                    "copies whose step is unknown");
    for (Member& member : roll_.members) member.step = number(member).value_or(0);
    if (by_step_) align_copies();
    std::ranges::stable_sort(roll_.members, {}, [&](const Member& member) {
      return std::tuple(position(member), is_copy(member));
    });

    const Member* before = nullptr;
    for (const Member& member : roll_.members) {
      if (!member.name.epoch) continue;
      if (before != nullptr && before->name.epoch > member.name.epoch) {
        fail(
            ErrorKind::selection,
            "there are two interleaved series in {}: {} is at step {}, but the earlier epoch {} is "
            "at step {}\n  Was training restarted here? Choose with --pattern, or list the "
            "checkpoints",
            roll_.label, quote(base_name(before->path)), before->step,
            quote(base_name(member.path)), member.step);
      }
      before = &member;
    }
  }

  // A series may number its names by something other than the step that is stored inside, which is
  // all that a copy has. Then a copy can be placed only through the checkpoint that it repeats.
  void align_copies() {
    std::map<std::optional<int64_t>, int64_t> numbers;
    for (const Member& member : roll_.members) {
      if (!is_copy(member) && member.facts.step) numbers.emplace(member.facts.step, member.step);
    }
    if (std::ranges::all_of(numbers, [](const auto& pair) { return pair.first == pair.second; })) {
      return;
    }
    roll_.remove_if(
        [&](const Member& member) {
          return is_copy(member) && !numbers.contains(member.facts.step);
        },
        "copies whose step is unknown");
    for (Member& member : roll_.members) {
      if (is_copy(member)) member.step = numbers.at(member.facts.step);
    }
  }

  [[noreturn]] void fail_to_order() const {
    for (const Member& member : roll_.members) {
      if (member.problem && !is_copy(member)) throw Error(*member.problem);
    }
    const auto stepless = std::ranges::find_if(roll_.members, std::not_fn(known_step));
    fail(ErrorKind::selection,
         "the checkpoints in {} cannot be put in order, as the step of {} is not known. Say where "
         "it is in the names with --pattern, or list the checkpoints",
         roll_.label,
         quote(base_name(
             (stepless == roll_.members.end() ? roll_.members.front() : *stepless).path)));
  }

  [[nodiscard]] std::pair<int64_t, int64_t> position(const Member& member) const {
    return {member.step, by_step_ ? 0 : member.name.step.value_or(member.name.offset)};
  }

  // The numbered file stands for its copies, unless it alone is unreadable.
  void merge_repeats() {
    std::vector<Member> merged;
    for (Member& member : roll_.members) {
      // With no steps to go by, a copy from the middle of an epoch could be any of that epoch's.
      const bool repeats =
          !merged.empty() && (position(merged.back()) == position(member) ||
                              (is_copy(member) && merged.back().step == member.step));
      if (!repeats) {
        merged.push_back(std::move(member));
        continue;
      }
      if (merged.back().problem && !member.problem) std::swap(merged.back(), member);
      merged.back().facts.metrics.merge(member.facts.metrics);
      roll_.pass_over("copies of a step that is counted once", base_name(member.path));
    }
    roll_.members = std::move(merged);
  }

  Roll& roll_;
  bool by_step_ = true;
};

}  // namespace

void Roll::pass_over(const std::string& reason, std::string name) {
  passed_over[reason].push_back(std::move(name));
}

std::vector<Member> Roll::remove_if(const std::function<bool(const Member&)>& unwanted,
                                    const std::string& reason) {
  std::vector<Member> kept;
  std::vector<Member> removed;
  for (Member& member : members) (unwanted(member) ? removed : kept).push_back(std::move(member));
  for (const Member& member : removed) pass_over(reason, base_name(member.path));
  members = std::move(kept);
  return removed;
}

Run put_in_order(Roll roll) {
  Sorter(roll).run();
  Run run{.label = std::move(roll.label), .members = std::move(roll.members)};
  for (const auto& [reason, names] : roll.passed_over) {
    run.diagnostics.add(Code::passed_over, "passed over {}: {}", reason, quote_some(names, 5));
  }
  return run;
}

}  // namespace ckavg
