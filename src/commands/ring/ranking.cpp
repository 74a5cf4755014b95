#include "commands/ring/ranking.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/text.h"
#include "commands/ring/save_folder.h"
#include "engine/engine.h"
#include "store/files.h"

namespace ckavg {
namespace {

void expire_all_but_best(std::vector<Tracked>& averages, const ScoreRecord& record) {
  std::vector<const Tracked*> live;  // Newest first, so that the newer of two equal scores wins.
  for (const Tracked& item : std::views::reverse(averages)) {
    if (item.is_live()) live.push_back(&item);
  }
  std::vector<const Tracked*> best = live;
  std::erase_if(best, [](const Tracked* item) { return !item->score; });
  const double sign = record.direction == Direction::maximize ? -1 : 1;
  std::ranges::stable_sort(best, {},
                           [&](const Tracked* item) { return sign * item->score.value_or(0); });
  // Until enough averages have a score, the newest of the others fill the places.
  std::ranges::copy_if(live, std::back_inserter(best),
                       [](const auto* item) { return !item->score; });

  std::set<const Tracked*> kept;
  for (const Tracked* item : best | std::views::take(record.keep_best.value_or(0)))
    kept.insert(item);
  for (const Tracked* item : live | std::views::take(record.keep_newest)) kept.insert(item);
  for (Tracked& item : averages) {
    const bool may_go = item.is_live() || item.status == Tracked::Status::abandoned;
    if (may_go && !kept.contains(&item)) item.status = Tracked::Status::expired;
  }
  sort_by_age(averages);
}

}  // namespace

Diagnostics record_score(const ScoreRecord& record, const RunOptions& options) {
  if (record.keep_best && *record.keep_best < 1)
    fail(ErrorKind::usage, "--keep-best must be 1 or more, not {}", *record.keep_best);
  const StoreScope scope(options);
  if (!is_file(record.save_dir / RingState::kFileName))
    fail(ErrorKind::usage, "{} holds no ring's averages", quote(record.save_dir.native()));
  const Lock lock = lock_save_folder(record.save_dir, options, [&] { check_interrupt(options); });
  StateFile file(record.save_dir, "ring", options);

  const auto is_scored = [position = record.position](const Tracked& item) {
    return item.is_live() && item.position == position;
  };
  const auto average = std::ranges::find_if(file.state().averages, is_scored);
  if (average == file.state().averages.end()) {
    fail(ErrorKind::usage, "the ring in {} has no average for that --epoch and --offset",
         quote(record.save_dir.native()));
  }
  if (record.keep_best && !average->running.empty()) {
    fail(ErrorKind::usage,
         "--keep-best cannot be combined with --running. A resumed training would go on from an "
         "average that lacks the checkpoints in between");
  }
  file.apply([record, is_scored](RingState& state) {
    for (Tracked& item : state.averages) {
      if (is_scored(item)) item.score = record.score;
    }
    if (record.keep_best) expire_all_but_best(state.averages, record);
  });
  file.store();
  file.settle();
  return prune_and_store(file, options);
}

}  // namespace ckavg
