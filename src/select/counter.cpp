#include "select/counter.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/text.h"
#include "frameworks/conventions.h"
#include "frameworks/metric_names.h"
#include "select/notes_beside.h"

namespace ckavg {
namespace {

// One pair for each checkpoint: the number in its name, and the number stored under some key.
using Points = std::vector<std::pair<double, double>>;

std::optional<int64_t> number_in_name(const Member& member) {
  return member.name.step    ? member.name.step
         : member.name.count ? member.name.count
                             : member.name.epoch;
}

std::optional<int64_t> whole_number_at(const Member& member, const std::string& key) {
  const auto found = member.facts.numbers.find(key);
  if (found == member.facts.numbers.end()) return std::nullopt;
  const double value = found->second;
  const bool is_count = value >= 0 && value < 0x1p53 && value == std::trunc(value);
  return is_count ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
}

// Returns the points for `key`. Returns none unless every readable checkpoint has the key, and the
// value rises whenever the name's number rises.
Points rising_points(const Chain& chain, const std::string& key) {
  Points points;
  const Member* before = nullptr;
  for (const Member& member : chain) {
    if (member.problem || (before != nullptr && before->name.order == member.name.order)) continue;
    const std::optional<int64_t> value = whole_number_at(member, key);
    if (!value || (!points.empty() && static_cast<double>(*value) <= points.back().second))
      return {};
    points.emplace_back(number_in_name(member).value_or(0), *value);
    before = &member;
  }
  return points;
}

bool lie_on_a_line(const Points& points) {
  const auto [x, y] = points[0];
  const auto [run, rise] = std::pair(points[1].first - x, points[1].second - y);
  // Two points always lie on a line, so the stored numbers must also be proportional to the names'
  // numbers, counted from 0 or from 1.
  const auto is_in_proportion = [&](double shift) {
    return std::abs((y * run) - ((x + shift) * rise)) <= run;
  };
  if (points.size() == 2) return is_in_proportion(0) || is_in_proportion(1);
  return std::ranges::all_of(points, [&](const auto& point) {
    return (point.second - y) * run == (point.first - x) * rise;
  });
}

void add_notes(const std::vector<Member*>& members) {
  for (const auto& [key, values] : read_notes_beside(members)) {
    for (Member* member : members) {
      if (values.contains(member)) member->facts.numbers.emplace(key, values.at(member).value);
    }
  }
}

// Assigns each unnumbered file the number that its name would have had, from its value of `key`.
void number_like_the_names(const Member& numbered, const std::string& key,
                           const std::vector<Member*>& others) {
  const int64_t offset =
      number_in_name(numbered).value_or(0) - whole_number_at(numbered, key).value_or(0);
  for (Member* member : others) {
    const std::optional<int64_t> value = whole_number_at(*member, key);
    if (!value || member->is_numbered() || member->facts.step || member->facts.epoch) continue;
    Name& name = member->name;
    (numbered.name.step    ? name.step
     : numbered.name.count ? name.count
                           : name.epoch) = *value + offset;
  }
}

}  // namespace

void find_counter(std::vector<Chain>& chains, const std::vector<Member*>& others) {
  if (chains.empty()) return;
  const Chain& chain = chains.front();
  const auto sound = std::ranges::find_if(chain, [](const Member& m) { return !m.problem; });
  if (sound == chain.end()) return;
  std::vector<Member*> all = others;
  for (Chain& each : chains) {
    for (Member& member : each) all.push_back(&member);
  }
  const auto says_nothing = [](const Member* member) { return member->facts.numbers.empty(); };
  if (std::ranges::any_of(others, says_nothing) && all.size() < 100) add_notes(all);

  // Any stored number may rise a few times by chance, but hardly five times in a row.
  constexpr size_t kBeyondChance = 6;
  std::string best;
  std::tuple<bool, double> best_merit;
  for (const auto& [key, value] : sound->facts.numbers) {
    const Points points = rising_points(chain, key);
    if (points.size() < 2 || names_best_so_far(key)) continue;
    const bool is_linear = lie_on_a_line(points);
    if (!is_linear && !names_progress(key) && points.size() < kBeyondChance) continue;
    const double rise = points.back().second - points.front().second;
    if (is_linear && rise == points.back().first - points.front().first &&
        std::abs(points.front().first - points.front().second) <= 1) {
      number_like_the_names(*sound, key, others);
    }
    // Prefer the counter that rises fastest, since it distinguishes the most checkpoints.
    const std::tuple merit(is_linear || names_progress(key), rise);
    if (merit <= best_merit) continue;
    best = key;
    best_merit = merit;
  }
  for (Member* member : all) {
    if (!best.empty()) member->counter = whole_number_at(*member, best);
  }
}

void resolve_unit_of_bounds(Run& run, const Selection& selection) {
  const auto stored = [](const Member& m) { return m.facts.step ? m.facts.step : m.counter; };
  const auto is_named_by_step = [](const Member& m) { return m.is_numbered() && m.name.step; };
  const auto goes_back = [&](const Member& a, const Member& b) { return stored(a) >= stored(b); };
  const int64_t bound =
      std::max({selection.since.value_or(0), selection.until.value_or(0), selection.min_gap});
  std::vector<Member>& members = run.members;
  if (bound == 0 || members.empty() || !stored(members.front()) ||
      std::ranges::any_of(members, is_named_by_step) ||
      std::ranges::adjacent_find(members, goes_back) != members.end()) {
    return;
  }
  const auto newest = std::find_if(members.rbegin(), members.rend(),
                                   [](const Member& member) { return member.is_numbered(); });
  if (newest == members.rend() || stored(*newest).value_or(0) - 1 <= newest->step) return;
  if (bound <= newest->step) {
    if (bound < stored(members.front()) || !newest->facts.step) return;
    run.diagnostics.add(Code::uncertain_order,
                        "{} could be a stored step or a number in the names, and is taken for the "
                        "step: {} is at step {}. To go by the names, give them with --pattern",
                        bound, quote(newest->text), stored(*newest).value_or(0));
  }
  for (Member& member : members) member.step = stored(member);
}

}  // namespace ckavg
