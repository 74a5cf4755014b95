#include "commands/ring/resuming.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/text.h"
#include "select/checkpoint_cache.h"
#include "store/files.h"

namespace ckavg {
namespace {

std::vector<Tracked> live_from(const std::vector<Tracked>& list, Position position) {
  std::vector<Tracked> found;
  std::ranges::copy_if(list, std::back_inserter(found), [&](const Tracked& item) {
    return item.is_live() && item.position >= position;
  });
  return found;
}

// Returns whether `arrival` starts a new training. A new training may make its first save at a
// later position than the old training did, so the weights are compared as well as the positions.
bool begins_again(const RingState& state, const CheckpointOnDisk& arrival, Position position,
                  const RunOptions& options) {
  const Tracked* before = newest_before(state, position);
  if (before == nullptr) return true;
  return CheckpointOnDisk(before->path, options).has_weights_of(*before) &&
         CheckpointCache().compare({.path = before->path}, {.path = arrival.path()}) >=
             Likeness::unrelated;
}

}  // namespace

std::optional<Resumption> find_resumption(const RingState& state, CheckpointOnDisk& arrival,
                                          Position position, const RunOptions& options,
                                          const std::vector<Location>& companions) {
  std::vector<Tracked> later = live_from(state.checkpoints, position);
  if (later.empty()) return std::nullopt;
  if (std::ranges::any_of(later,
                          [&](const Tracked& item) { return arrival.has_weights_of(item); })) {
    return std::nullopt;
  }
  // Calls may also arrive out of order, which is not a resumption. In that case the checkpoints at
  // later positions are also the newer files.
  const Location place = place_of(arrival.path());
  const auto is_superseded = [&](const Tracked& item) {
    return item.position == position || item.is_at(place) || item.modified < arrival.modified();
  };
  if (std::ranges::none_of(later, is_superseded)) return std::nullopt;

  const bool goes_back = later.back().position > position;
  const bool is_restart =
      goes_back && companions.empty() && begins_again(state, arrival, position, options);
  std::erase_if(later,
                [&](const Tracked& item) { return std::ranges::count(companions, item.path) > 0; });
  const int64_t number = is_restart || later.empty() ? 0 : later.front().number;
  return Resumption{.checkpoints = std::move(later),
                    .averages = live_from(state.averages, position),
                    .is_restart = is_restart,
                    .number = number};
}

Resumption declared_resumption(const RingState& state, const ResumePoint& point,
                               const std::vector<Location>& named) {
  const Position last = {point.epoch, point.offset.value_or(Position::kEnd)};
  const auto is_given_up = [&](const Tracked& item) {
    return item.is_live() && (point.is_restart || item.position > last);
  };
  Resumption resumption{.is_restart = point.is_restart, .is_declared = true};
  std::ranges::copy_if(state.averages, std::back_inserter(resumption.averages), is_given_up);
  for (const Tracked& item : state.checkpoints) {
    if (!is_given_up(item)) continue;
    if (resumption.number == 0 && !point.is_restart) resumption.number = item.number;
    // The newest of the named is a new file, although it may have the name of an old one.
    if (std::count(named.begin(), named.end() - 1, item.path) == 0)
      resumption.checkpoints.push_back(item);
  }
  return resumption;
}

void Resumption::apply_to(RingState& state) const {
  const auto leave = [&](std::vector<Tracked>& list, const std::vector<Tracked>& left) {
    std::set<std::pair<Location, Position>> keys;
    for (const Tracked& item : left) keys.emplace(item.path, item.position);
    for (Tracked& item : list) {
      // Entries that await deletion expired in favour of the checkpoints now being abandoned, so
      // those entries are spared.
      if (item.status == Tracked::Status::expired) item.status = Tracked::Status::spared;
      if (!item.is_live() || !keys.contains({item.path, item.position})) continue;
      item.status = is_restart ? Tracked::Status::spared : Tracked::Status::abandoned;
    }
    sort_by_age(list);
  };
  leave(state.checkpoints, checkpoints);
  leave(state.averages, averages);
}

Diagnostics Resumption::warning(const Location& arrival) const {
  std::vector<std::string> lists;
  for (const auto* list : {&checkpoints, &averages}) {
    std::vector<std::string> names;
    for (const Tracked& item : std::views::reverse(*list)) names.push_back(base_name(item.path));
    if (!names.empty()) lists.push_back(quote_some(names, 5));
  }
  Diagnostics found;
  if (is_restart) {
    found.add(Code::restarted,
              "training has begun again at {}. These files are from the earlier training, so they "
              "enter no average, and "
              "ckavg will not delete them: {}",
              quote(base_name(arrival)), join(lists, "; "));
  } else {
    found.add(Code::resumed,
              "training was resumed from an earlier point, and {} has new weights. These files are "
              "from the steps that it gave up, so they enter no "
              "average, and are the first to be deleted: {}",
              quote(base_name(arrival)), join(lists, "; "));
  }
  return found;
}

const Tracked* newest_before(const RingState& state, Position position) {
  for (const Tracked& item : std::views::reverse(state.checkpoints)) {
    if (item.is_live() && item.position < position) return &item;
  }
  return nullptr;
}

int64_t next_number(const RingState& state, Position position) {
  for (const Tracked& item : std::views::reverse(state.checkpoints)) {
    if (item.is_live() && item.position <= position) return item.number + 1;
  }
  return 1;
}

void check_window(const Tracked& newest, size_t inputs, int64_t window, Diagnostics& found) {
  if (std::cmp_greater_equal(inputs, window) || newest.number < window) return;
  found.add(Code::window_not_full,
            "the average at {} is of {}, and not of {}, because the earlier ones were deleted or "
            "overwritten. Have the trainer keep more of them, each under a name of its own",
            quote(base_name(newest.path)), count_of(inputs, "checkpoint"), window);
}

}  // namespace ckavg
