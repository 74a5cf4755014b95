#include "select/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/conventions.h"
#include "select/name_fields.h"

namespace ckavg {
namespace {

using Role = Field::Role;
using Numbers = std::vector<double>;

int64_t whole(double value) {
  return std::isfinite(value) ? static_cast<int64_t>(std::clamp(value, -9e18, 9e18)) : 0;
}

// Infers the role of each number in names that have the same `NameFields::shape`. The table has a
// row for each name, and a column for each number in the name.
class Table {
 public:
  explicit Table(std::vector<const NameFields*> rows) : rows_(std::move(rows)) {
    for (const Field& field : rows_.front()->fields) roles_.push_back(field.role);
    mark_dates();
    if (columns({Role::epoch, Role::step, Role::time}).empty()) {
      find_counts();
    } else {
      classify_remaining_numbers();
    }
    // What is left is either the same in every name, as in "gpt2", or a score with no label.
    for (const size_t column : columns({Role::unknown, Role::setting})) {
      const bool is_score = !is_whole(column) && field(column).label.empty();
      if (varies(column) || is_score) roles_[column] = Role::ignored;
      if (is_score) unlabelled_scores_.push_back(column);
    }
    check_steps();
  }

  [[nodiscard]] Name name_at(size_t row) const {
    const NameFields& split = *rows_[row];
    Name name{.words = split.words,
              .suffix = split.suffix,
              .scheme = split.shape,
              .doubt = doubt_,
              .metrics = split.scores,
              .says_best = split.says_best};
    for (size_t column = 0; column < roles_.size(); ++column) {
      const Field& field = split.fields[column];
      const std::string spelled = fmt::format("{}={}", field.label, field.value);
      const Role role = roles_[column];
      if (role == Role::unknown || role == Role::setting) name.words.insert(spelled);
      if (role == Role::identity || role == Role::rank) name.identity.insert(spelled);
      if (role == Role::rank) name.has_rank = true;
      if (role == Role::ignored && !field.label.empty())
        name.other_fractions[field.label] = field.value;
    }
    if (unlabelled_scores_.size() == 1)
      name.unlabelled_score = split.fields[unlabelled_scores_[0]].value;
    name.order = progress(row);
    if (!name.order.empty()) name.kind = Name::Kind::numbered;
    if (split.says_average) name.kind = Name::Kind::average;
    if (split.says_temporary) name.kind = Name::Kind::temporary;
    add_position(row, name);
    return name;
  }

 private:
  using Columns = std::vector<size_t>;

  [[nodiscard]] const Field& field(size_t column) const { return rows_.front()->fields[column]; }
  [[nodiscard]] double value(size_t row, size_t column) const {
    const double number = rows_[row]->fields[column].value;
    return std::isnan(number) ? 0 : number;
  }

  // Returns the columns that have any of `roles`, in the order of `roles`.
  [[nodiscard]] Columns columns(std::initializer_list<Role> roles) const {
    Columns found;
    for (const Role role : roles) {
      for (size_t column = 0; column < roles_.size(); ++column) {
        if (roles_[column] == role) found.push_back(column);
      }
    }
    return found;
  }

  [[nodiscard]] Numbers values(size_t row, const Columns& wanted) const {
    Numbers found;
    for (const size_t column : wanted) found.push_back(value(row, column));
    return found;
  }

  [[nodiscard]] std::set<Numbers> distinct(const Columns& wanted) const {
    std::set<Numbers> found;
    for (size_t row = 0; row < rows_.size(); ++row) found.insert(values(row, wanted));
    return found;
  }

  [[nodiscard]] bool varies(size_t column) const { return distinct({column}).size() > 1; }

  [[nodiscard]] bool is_whole(size_t column) const {
    return std::ranges::all_of(rows_,
                               [&](const NameFields* row) { return row->fields[column].is_whole; });
  }

  [[nodiscard]] bool lies_within(size_t column, double least, double most) const {
    if (column >= roles_.size() || roles_[column] != Role::unknown || !is_whole(column))
      return false;
    const std::set<Numbers> found = distinct({column});
    return found.begin()->front() >= least && found.rbegin()->front() <= most;
  }

  // Returns whether the column counts from 0 or 1 with no gap, as ranks and folds do.
  [[nodiscard]] bool has_no_gap(size_t column) const {
    const auto count = static_cast<double>(distinct({column}).size());
    return lies_within(column, 0, count - 1) || lies_within(column, 1, count);
  }

  [[nodiscard]] bool repeats(size_t column) const {
    return distinct({column}).size() < rows_.size();
  }

  [[nodiscard]] Columns progress_columns() const {
    return columns({Role::time, Role::epoch, Role::step, Role::count});
  }
  [[nodiscard]] Numbers progress(size_t row) const { return values(row, progress_columns()); }

  // Marks dates such as "2024-01-05" or "20240105". Unlabelled numbers after a date are the time of
  // day.
  void mark_dates() {
    for (size_t column = 0; column < roles_.size(); ++column) {
      const bool is_date = lies_within(column, 2000'01'01, 2099'12'31) ||
                           lies_within(column, 2000'01'01'00'00'00, 2099'12'31'23'59'59) ||
                           (lies_within(column, 2000, 2099) && lies_within(column + 1, 1, 12) &&
                            lies_within(column + 2, 1, 31));
      const bool goes_on = column > 0 && roles_[column - 1] == Role::time &&
                           field(column).label.empty() && lies_within(column, 0, 1e9);
      if (is_date || goes_on) roles_[column] = Role::time;
    }
    // A date that never changes is when the run began.
    const Columns times = columns({Role::time});
    if (distinct(times).size() > 1 || times.size() == roles_.size()) return;
    for (const size_t column : times) roles_[column] = Role::setting;
  }

  // Returns whether the column counts batches within the preceding epoch, as in "epoch3_500" and
  // "e3b500".
  [[nodiscard]] bool is_batch_of_epoch(size_t column) const {
    return column > 0 && roles_[column - 1] == Role::epoch && columns({Role::step}).empty() &&
           is_one_of(field(column).label, {"", "b", "i"}) && is_whole(column) &&
           !has_no_gap(column);
  }

  // Assigns roles to the remaining numbers when some number is labelled as an epoch or a step, or
  // is a date. The remaining numbers then seldom measure progress.
  void classify_remaining_numbers() {
    for (const size_t column : columns({Role::unknown, Role::setting})) {
      if (!varies(column)) continue;
      Columns key = columns({Role::time, Role::epoch, Role::step, Role::identity, Role::rank});
      const size_t without = distinct(key).size();
      key.push_back(column);
      const bool tells_apart = is_whole(column) && distinct(key).size() > without;
      const bool is_labelled = !field(column).label.empty();
      const bool is_named_choice =
          roles_[column] == Role::setting || (is_labelled && is_whole(column));
      if (tells_apart && is_batch_of_epoch(column)) {
        roles_[column] = Role::step;
      } else if (tells_apart && without == 1 && !is_labelled && !has_no_gap(column)) {
        // The labelled numbers never change, so in "batch32_500" the batch is a setting.
        for (const size_t other : columns({Role::epoch, Role::step})) roles_[other] = Role::setting;
        roles_[column] = Role::count;
      } else if (tells_apart || (repeats(column) && is_named_choice)) {
        roles_[column] = Role::identity;
      } else if (repeats(column) && has_no_gap(column) && !rise_together({column, key.front()})) {
        doubt_ = "a number in their names may be a fold or a rank";
      }
    }
  }

  // Finds the progress among the unlabelled numbers, when no number is an epoch, a step or a date.
  void find_counts() {
    Columns candidates = columns({Role::unknown});
    std::erase_if(candidates, [&](size_t column) { return !is_whole(column); });
    Columns varying = candidates;
    std::erase_if(varying, [&](size_t column) { return !varies(column); });
    if (varying.size() > 1 && repeats(varying.back()) && has_no_gap(varying.back()) &&
        !rise_together(varying)) {
      roles_[varying.back()] = Role::identity;  // As in "model_500_0" and "model_500_1".
      varying.pop_back();
    }
    for (const size_t column : varying) roles_[column] = Role::count;
    if (!rise_together(varying)) doubt_ = "the numbers in their names do not rise together";
    for (const size_t column : columns({Role::setting})) {
      if (varies(column) && repeats(column)) roles_[column] = Role::identity;
    }
    if (!varying.empty()) return;

    const Columns versions = columns({Role::identity});
    const bool has_marker_word = rows_.front()->has_marker_word;
    if (!candidates.empty() && !(has_marker_word && field(candidates.back()).is_attached)) {
      roles_[candidates.back()] = Role::count;
    } else if (versions.size() == 1 && field(versions.front()).label == "v" &&
               varies(versions.front()) && !has_marker_word) {
      roles_[versions.front()] = Role::count;
      doubt_ = "they are numbered as versions, which may be separate trainings";
    }
  }

  [[nodiscard]] bool rise_together(const Columns& wanted) const {
    const std::set<Numbers> sorted = distinct(wanted);
    const auto falls = [](const Numbers& before, const Numbers& after) {
      return !std::ranges::equal(before, after, std::less_equal());
    };
    return std::ranges::adjacent_find(sorted, falls) == sorted.end();
  }

  // Sets `steps_restart_` if steps count from the start of each epoch, and not of training. Sets
  // `doubt_` if steps go back at only some epochs, or while dates advance, which suggests a
  // restart.
  void check_steps() {
    Columns key = columns({Role::identity, Role::rank});
    const auto series = static_cast<ptrdiff_t>(key.size());
    std::ranges::copy(progress_columns(), std::back_inserter(key));
    const size_t times = columns({Role::time}).size();
    const size_t epochs = columns({Role::epoch}).size();
    const size_t epoch = static_cast<size_t>(series) + times;
    const size_t step = epoch + epochs;
    const bool has_steps = !columns({Role::step}).empty();

    size_t rises = 0;
    size_t falls = 0;
    const std::set<Numbers> sorted = distinct(key);
    for (auto a = sorted.begin(), b = std::next(a); b != sorted.end(); ++a, ++b) {
      if (!std::equal(a->begin(), a->begin() + series, b->begin())) continue;
      const auto progress_at = static_cast<ptrdiff_t>(epoch);
      if (std::lexicographical_compare(b->begin() + progress_at, b->end(), a->begin() + progress_at,
                                       a->end())) {
        doubt_ = "their steps go back as their dates go on";
      }
      if (epochs == 0 || !has_steps || (*a)[epoch] == (*b)[epoch]) continue;
      ++((*b)[step] > (*a)[step] ? rises : falls);
    }
    steps_restart_ = falls > 0;
    if (!steps_restart_ || !varies(columns({Role::step}).front())) return;
    if (rises > 0) doubt_ = "their steps go back at some epochs and not at others";
    // In "batch32_epoch3" and "batch64_epoch3", the batch is a size.
    if (columns({Role::step}).front() < columns({Role::epoch}).front()) {
      doubt_ = "the number before the epoch in their names may be a setting";
    }
  }

  void add_position(size_t row, Name& name) const {
    const Numbers epochs = values(row, columns({Role::epoch}));
    const Numbers steps = values(row, columns({Role::step}));
    const Numbers counts = values(row, columns({Role::count}));
    if (!epochs.empty()) name.epoch = whole(epochs.front());
    if (!epochs.empty() && !is_whole(columns({Role::epoch}).front())) {
      name.offset = std::lround(1000 * (epochs.front() - std::floor(epochs.front())));
    }
    if (!steps.empty() && steps_restart_) name.offset = whole(steps.front());
    if (!steps.empty() && !steps_restart_) name.step = whole(steps.front());
    if (!counts.empty()) name.count = whole(counts.back());
    if (counts.size() == 2) name.epoch = whole(counts.front());  // As in "checkpoint_3_1500".
  }

  std::vector<const NameFields*> rows_;
  std::vector<Role> roles_;  // One for each column.
  Columns unlabelled_scores_;
  std::string doubt_;
  bool steps_restart_ = false;
};

void resolve_signs(std::vector<NameFields>& splits) {
  std::set<std::string> attached;
  for (const NameFields& split : splits) {
    attached.insert(split.attached_scores.begin(), split.attached_scores.end());
  }
  for (NameFields& split : splits) {
    for (const std::string& metric : split.dashed_scores) {
      if (attached.contains(metric)) split.scores[metric] *= -1;
    }
  }
}

Name name_by_rule(const NameRule& rule, const Pattern::Groups& groups, const Name& plain) {
  using Group = NameRule::Group;
  Name name{.kind = rule.kind,
            .suffix = plain.suffix,
            .scheme = rule.pattern,
            .says_best = plain.says_best};
  std::string metric;
  for (size_t i = 0; i < rule.groups.size(); ++i) {
    const std::string& text = groups[i];
    if (text.empty()) continue;
    switch (rule.groups[i]) {
      case Group::epoch: name.epoch = parse_integer(text); break;
      case Group::offset: name.offset = parse_integer(text).value_or(Name::kEndOfEpoch); break;
      case Group::step: name.step = parse_integer(text); break;
      case Group::metric: metric = text; break;
      case Group::score: name.metrics[metric] = parse_number(text).value_or(0); break;
      case Group::rank:
        name.identity = {text};
        name.has_rank = true;
        break;
    }
  }
  if (name.kind == Name::Kind::numbered) {
    for (const int64_t number : {name.step.value_or(0), name.epoch.value_or(0), name.offset}) {
      name.order.push_back(static_cast<double>(number));
    }
  }
  return name;
}

}  // namespace

std::vector<Name> read_names(const std::vector<std::string>& texts) {
  std::vector<NameFields> splits;
  std::map<std::string, std::vector<size_t>> by_shape;
  for (const std::string& text : texts) {
    splits.push_back(split_name(text));
    by_shape[splits.back().shape].push_back(splits.size() - 1);
  }
  resolve_signs(splits);

  std::vector<Name> names(texts.size());
  for (const auto& [shape, indexes] : by_shape) {
    std::vector<const NameFields*> rows;
    for (const size_t i : indexes) rows.push_back(&splits[i]);
    const Table table(std::move(rows));
    for (size_t row = 0; row < indexes.size(); ++row) {
      Name& name = names[indexes[row]] = table.name_at(row);
      if (is_ordinary_file(texts[indexes[row]])) name.kind = Name::Kind::ordinary;
    }
  }
  return names;
}

void apply_rules(const Profile& profile, const std::vector<std::string>& texts,
                 std::vector<Name>& names) {
  std::vector<Pattern> patterns;
  for (const NameRule& rule : profile.names) patterns.emplace_back(rule.pattern);
  for (size_t i = 0; i < texts.size(); ++i) {
    for (size_t rule = 0; rule < patterns.size(); ++rule) {
      if (const std::optional<Pattern::Groups> groups = patterns[rule].match(texts[i])) {
        names[i] = name_by_rule(profile.names[rule], *groups, names[i]);
        break;
      }
    }
  }
}

Name read_name(const std::string& text, const Profile& profile) {
  std::vector<Name> names = read_names({text});
  apply_rules(profile, {text}, names);
  return names.front();
}

}  // namespace ckavg
