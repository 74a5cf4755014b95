#include "select/joining.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/text.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using Numbering = std::optional<int64_t> (*)(const Member&);

// One candidate match between rows and checkpoints: an axis of the log (step or epoch), one kind of
// checkpoint number, and the offset from a checkpoint's number to its row's.
struct Fit {
  const LogAxis* axis = nullptr;
  std::string_view unit;
  int64_t offset = 0;
  std::map<const Member*, int64_t> rows;  // The number of each checkpoint's row, if it has one.
  size_t numbered = 0;                    // How many checkpoints have a number of this kind.
  int64_t lowest = 0;                     // The range of the checkpoints' numbers.
  int64_t highest = 0;

  [[nodiscard]] bool is_complete() const { return !rows.empty() && rows.size() == numbered; }
};

// Matches `members`, which are oldest first, to the rows of `axis` at `offset`. If several
// checkpoints share a number, as the saves within one epoch do, the row belongs to the newest.
template <typename Number>
Fit fit_numbers(const LogAxis& axis, std::string_view unit, std::span<Member* const> members,
                const Number& number_of, int64_t offset) {
  std::map<int64_t, const Member*> by_number;
  for (const Member* member : members) {
    const std::optional<int64_t> number = number_of(*member);
    if (number && std::abs(static_cast<double>(*number)) < 0x1p62) by_number[*number] = member;
  }
  Fit fit{.axis = &axis, .unit = unit, .offset = offset, .numbered = by_number.size()};
  if (by_number.empty()) return fit;
  fit.lowest = by_number.begin()->first;
  fit.highest = by_number.rbegin()->first;
  for (const auto& [number, member] : by_number) {
    if (axis.cells.contains(number + offset)) fit.rows[member] = number + offset;
  }
  return fit;
}

// Returns whether the fit has rows and a plausible offset. Logs and names count from 0 or from 1,
// so a log that starts at 1, for example, cannot be one behind the names.
bool is_possible(const Fit& fit) {
  return !fit.rows.empty() && !(fit.offset < 0 && (fit.axis->first == 1 || fit.lowest == 0)) &&
         !(fit.offset > 0 && fit.axis->first == 0);
}

JoinedScores scores_of(const Fit& fit, std::string doubt = "") {
  JoinedScores joined{.doubt = std::move(doubt)};
  for (const auto& [member, number] : fit.rows)
    joined.scores[member] = {fit.axis->cells.at(number), fmt::format("{} {}", fit.unit, number)};
  if (fit.axis->starts_twice && joined.doubt.empty()) {
    joined.doubt =
        fmt::format("the log has several values at {} {}, and the last of each {} is taken",
                    fit.unit, fit.axis->first.value_or(0), fit.unit);
  }
  return joined;
}

JoinedScores ambiguous(const Fit& one, const Fit& other) {
  const auto& [member, number] = *std::ranges::find_if(one.rows, [&](const auto& row) {
    const auto found = other.rows.find(row.first);
    return found == other.rows.end() || found->second != row.second || one.axis != other.axis;
  });
  const auto second = other.rows.find(member);
  return {.doubt = fmt::format(
              "the row of {} could be that of {} {} or of {} {}", quote(member->text), one.unit,
              number, other.unit,
              second != other.rows.end() ? second->second : number - one.offset + other.offset),
          .is_ambiguous = true};
}

class Joiner {
 public:
  Joiner(const LogSeries& series, std::span<Member* const> members, bool is_named_by_user)
      : series_(series), members_(members), is_named_by_user_(is_named_by_user) {}

  JoinedScores run() {
    if (!series_.by_name.empty()) return by_name();
    const std::vector<Fit> exact = is_named_by_user_ ? fits({0}) : std::vector<Fit>();
    const auto complete = std::ranges::find_if(exact, &Fit::is_complete);
    if (const Fit own = by_framework();
        !own.rows.empty() && (own.is_complete() || complete == exact.end())) {
      return scores_of(own);
    }
    if (is_named_by_user_)
      return exact.empty() ? JoinedScores()
                           : scores_of(complete != exact.end() ? *complete : exact[0]);
    return by_evidence();
  }

 private:
  [[nodiscard]] JoinedScores by_name() const {
    JoinedScores joined;
    for (const auto& [member, cell] : series_.by_name) joined.scores[member] = {cell};
    if (series_.repeats_a_name)
      joined.doubt = "the log gives one checkpoint several values, and the last is taken";
    return joined;
  }

  [[nodiscard]] Fit by_framework() const {
    const LogColumn column{.file_name = series_.file->path.filename(),
                           .metric = series_.metric,
                           .is_event_file = series_.kind == logs::Kind::events,
                           .is_table = series_.kind == logs::Kind::table,
                           .has_steps = series_.by_step.first.has_value()};
    const auto number_of = [&](const Member& member) -> std::optional<int64_t> {
      const Profile* profile = member.facts.profile;
      if (profile == nullptr || profile->row_in_log == nullptr) return std::nullopt;
      return profile->row_in_log(column, member.name, member.facts);
    };
    return column.has_steps ? fit_numbers(series_.by_step, "step", members_, number_of, 0)
                            : fit_numbers(series_.by_epoch, "epoch", members_, number_of, 0);
  }

  // Tries each pairing of a log axis with a kind of checkpoint number, at each of `offsets`.
  // Returns the fits of the first pairing that has a row for every checkpoint or, failing that, of
  // the pairing with the most rows. Steps are paired with steps, and epochs with epochs, before any
  // guess.
  [[nodiscard]] std::vector<Fit> fits(std::initializer_list<int64_t> offsets) const {
    const Numbering named_step = [](const Member& m) {
      return m.name.step ? m.name.step : m.facts.step;
    };
    const Numbering stored_step = [](const Member& m) { return m.facts.step; };
    const Numbering named_epoch = [](const Member& m) { return m.epoch(); };
    const Numbering count = [](const Member& m) { return m.name.count; };
    const Numbering counter = [](const Member& m) { return m.counter; };
    struct Pairing {
      const LogAxis& axis;
      std::string_view unit;
      Numbering number_of;
      bool is_guess = false;  // The axis and the number may count different things.
    };
    const LogAxis& steps = series_.by_step;
    const LogAxis& epochs = series_.by_epoch;
    std::vector<Fit> partial;
    for (const auto& [axis, unit, number_of, is_guess] :
         {Pairing{steps, "step", named_step}, Pairing{steps, "step", stored_step},
          Pairing{epochs, "epoch", named_epoch}, Pairing{steps, "step", count, true},
          Pairing{epochs, "epoch", count, true}, Pairing{steps, "step", counter, true},
          Pairing{epochs, "epoch", counter, true}, Pairing{steps, "step", named_epoch, true}}) {
      std::vector<Fit> found;
      for (const int64_t offset : offsets) {
        Fit fit = fit_numbers(axis, unit, members_, number_of, offset);
        // A log of every step has rows 1, 2 and 3 too, but those rows are not epochs 1 to 3. Even
        // with two steps in an epoch, such a log is twice as long as the run of checkpoints.
        const int64_t saves = fit.highest + (fit.lowest == 0 ? 1 : 0);
        const bool goes_far_beyond = is_guess && !is_named_by_user_ && !fit.rows.empty() &&
                                     axis.last.value_or(0) / 2 >= saves &&
                                     axis.cells.contains(fit.highest + 1);
        const bool covers_most = 2 * fit.numbered >= members_.size();
        if (is_possible(fit) && covers_most && !goes_far_beyond) found.push_back(std::move(fit));
      }
      if (std::ranges::any_of(found, &Fit::is_complete)) return found;
      if (partial.empty() || (!found.empty() && most_rows(found) > most_rows(partial)))
        partial = std::move(found);
    }
    return partial;
  }

  static size_t most_rows(const std::vector<Fit>& some) {
    return std::ranges::max(some, {}, [](const Fit& fit) { return fit.rows.size(); }).rows.size();
  }

  // Returns whether each checkpoint stores the number that is in its name. If so, the log most
  // likely records the same variable.
  [[nodiscard]] bool stored_numbers_match_names() const {
    return std::ranges::all_of(members_, [](const Member* member) {
      const Name& name = member->name;
      const Facts& facts = member->facts;
      const std::optional<int64_t> named = name.step    ? name.step
                                           : name.epoch ? name.epoch
                                                        : name.count;
      return !named || named == facts.step || named == facts.epoch || named == member->counter;
    });
  }

  // Returns whether each checkpoint's stored epoch is one less than the number in its name.
  [[nodiscard]] bool stored_epochs_are_one_less() const {
    return std::ranges::all_of(members_, [](const Member* member) {
      const std::optional<int64_t> named =
          member->name.epoch ? member->name.epoch : member->name.count;
      return !named || (member->facts.epoch && *member->facts.epoch == *named - 1);
    });
  }

  [[nodiscard]] JoinedScores by_evidence() const {
    std::vector<Fit> found = fits({0, -1, 1});
    if (found.empty()) return {};
    const size_t most = most_rows(found);
    const bool fits_as_it_is = found.front().offset == 0;
    std::erase_if(found, [&](const Fit& fit) { return fit.rows.size() < most; });
    const Fit& first = found.front();
    if (found.size() == 1) {
      // Rows 0 to 4 for checkpoints 1 to 5 have a second reading: row 0 is an evaluation before
      // training, and the newest checkpoint has not been evaluated yet.
      const bool may_lack_newest = first.offset < 0 && fits_as_it_is &&
                                   !first.axis->is_trained_at_zero && !stored_epochs_are_one_less();
      return scores_of(first, may_lack_newest ? "the log's numbers are taken to be one below the "
                                                "checkpoints', which the rows only suggest"
                                              : "");
    }
    // With any other offset, the log would have gone on past the newest checkpoint.
    const bool ends_together = first.offset == 0 && first.axis->last == first.highest;
    const bool has_no_gap = first.highest - first.lowest + 1 == std::ssize(first.rows);
    if (first.is_complete() && ends_together && (has_no_gap || stored_numbers_match_names()))
      return scores_of(first);
    return ambiguous(first, found[1]);
  }

  const LogSeries& series_;
  std::span<Member* const> members_;
  bool is_named_by_user_;
};

}  // namespace

JoinedScores join_series(const LogSeries& series, std::span<Member* const> members,
                         bool is_named_by_user) {
  return Joiner(series, members, is_named_by_user).run();
}

}  // namespace ckavg
