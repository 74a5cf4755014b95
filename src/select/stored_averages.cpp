#include "select/stored_averages.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "select/name_fields.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool is_within_steps(std::optional<int64_t> step, const Selection& selection) {
  return step >= selection.since && (!selection.until || step <= selection.until);
}

}  // namespace

Choice choose_interval(const std::vector<fs::path>& inputs, const Selection& selection) {
  CheckpointCache cache;
  const Run run = scan_run(inputs, {.pattern = selection.pattern}, cache);
  // A run may also have saves from within its epochs.
  const auto ends_an_epoch = [](const Member& member) { return member.name.epoch.has_value(); };
  const bool by_epoch = std::ranges::any_of(run.members, ends_an_epoch);
  std::vector<const Member*> ends;
  for (const Member& member : run.members) {
    if (is_within_steps(member.step, selection) && (!by_epoch || ends_an_epoch(member)))
      ends.push_back(&member);
  }
  if (ends.size() < 2) {
    fail(ErrorKind::selection,
         "an interval needs a checkpoint at each end, and {} has {} to choose", run.label,
         ends.size());
  }

  const Member& later = *ends.back();
  const int64_t last = by_epoch ? later.name.epoch.value_or(0) : std::ssize(ends) - 1;
  const Member* earlier = selection.last ? nullptr : ends.front();
  for (int64_t place = 0; const Member* member : ends) {
    const int64_t number = by_epoch ? member->name.epoch.value_or(0) : place++;
    if (last - number == selection.last) earlier = member;
  }
  if (earlier == nullptr) {
    fail(ErrorKind::selection, "the interval starts {} before {}, but {} has no checkpoint there",
         count_of(static_cast<uint64_t>(selection.last.value_or(0)), by_epoch ? "epoch" : "save"),
         quote(later.text), run.label);
  }
  return {.inputs = {{later.path, 1, later.step}, {earlier->path, 0, earlier->step}},
          .diagnostics = run.findings(),
          .doubts = run.doubts,
          .run = run.folder};
}

Choice choose_snapshots(const fs::path& folder, const Selection& selection) {
  if (uses_metric(selection) || selection.min_gap > 0 || selection.per_run) {
    fail(ErrorKind::usage,
         "--weighting posthoc chooses from a folder by --last, --since and --until alone");
  }
  Choice choice{.run = folder};
  std::set<std::optional<int64_t>, std::greater<>> steps;
  for (const std::string& name : list_folder(folder)) {
    if (is_ordinary_file(name) || !is_checkpoint_suffix(split_name(name).suffix)) continue;
    const Facts facts = read_facts(folder / name, read_metadata(folder / name));
    if (!facts.snapshot_of || facts.is_average || !is_within_steps(facts.step, selection)) continue;
    choice.inputs.push_back({folder / name, 0, facts.step});
    steps.insert(facts.step);
  }
  if (selection.last && std::ssize(steps) > *selection.last) {
    const std::optional<int64_t> too_old = *std::next(steps.begin(), *selection.last);
    std::erase_if(choice.inputs, [&](const Choice::Input& input) { return input.step <= too_old; });
  }
  std::ranges::stable_sort(choice.inputs, std::greater(), &Choice::Input::step);
  for (size_t rank = choice.inputs.size(); Choice::Input& input : choice.inputs)
    input.rank = --rank;
  return choice;
}

}  // namespace ckavg
