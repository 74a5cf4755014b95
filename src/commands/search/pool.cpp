#include "commands/search/pool.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "publish/inventory.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// Listed checkpoints are taken to be oldest first, as in the other commands.
Choice choose_pool(const std::vector<fs::path>& run, const SearchOptions& options) {
  const Selection& selection = options.average.selection;
  if (run.empty()) fail(ErrorKind::usage, "no run is named");
  if (!selects(selection) && (run.size() > 1 || !is_folder(run.front()))) {
    return Choice::newest_first(run);
  }
  // The scorer's direction is the fallback for a metric of the run whose direction is unknown.
  if (selection.per_run) {
    Choice choice = choose_per_run(run, selection, options.direction);
    // A mix takes A and B in the order that they are named, and B must come first to be the donor.
    if (options.strategy == Strategy::mix) std::ranges::reverse(choice.inputs);
    return choice;
  }
  CheckpointCache cache;
  return choose_from(scan_run(run, selection, cache), selection, cache, options.direction);
}

std::string version_of(const fs::path& checkpoint) {
  const Inventory files(checkpoint);
  return fmt::format("{}@{}", files.read_fingerprint(), files.modified());
}

}  // namespace

Pool::Pool(const std::vector<fs::path>& run, const SearchOptions& options, const Recipe& recipe)
    : all_(choose_pool(run, options)), recipe_(recipe) {
  for (const Choice::Input& input : all_.inputs) versions_.push_back(version_of(input.path));
}

Choice Pool::choice_of(const Subset& subset) const {
  Choice choice = all_;
  choice.inputs.clear();
  for (const size_t member : subset) {
    Choice::Input input = all_.inputs[member];
    const auto is_older = [&](size_t other) {
      return all_.inputs[other].rank < all_.inputs[member].rank;
    };
    input.rank = static_cast<size_t>(std::ranges::count_if(subset, is_older));
    // The command that reproduces the winner lists its inputs, and so uses the steps stored in
    // them. Do the same here.
    if (recipe_.weighing.rule.goes_by_position()) input.step.reset();
    choice.inputs.push_back(std::move(input));
  }
  return choice;
}

std::string Pool::key_of(const Candidate& candidate) const {
  const Choice choice = choice_of(candidate.subset);
  const std::optional<int64_t> since = recipe_.inputs.selection.since;
  std::string key;
  std::map<size_t, size_t> run_lengths;
  for (size_t i = 0; i < choice.inputs.size(); ++i) {
    const Choice::Input& input = choice.inputs[i];
    key += fmt::format(" {}#{}", versions_[candidate.subset[i]], input.rank);
    if (all_.is_per_run) key += fmt::format(" of {}", input.run);
    ++run_lengths[input.run];
    if (recipe_.weighing.rule.goes_by_position()) continue;
    const int64_t start = input.step_before.value_or(since < input.step ? since.value_or(0) : 0);
    key += fmt::format(" from {} to {}", start, input.step.value_or(0));
  }
  if (candidate.mix) key += fmt::format(" mix {}", *candidate.mix);

  // Earlier releases made a different model for these candidates, so a suffix keeps their cached
  // scores from matching. Plan::corrections does the same for cases that affect every candidate.
  const auto differs = [&](const auto& run) { return run.second != run_lengths.begin()->second; };
  if (recipe_.weighing.rule.kind == Weighting::Kind::uniform &&
      std::ranges::any_of(run_lengths, differs)) {
    key += " !equal-runs";
  }
  if (recipe_.tensors.lora == Lora::exact && (candidate.mix == 0 || candidate.mix == 1))
    key += " !zero-weight";
  return key;
}

bool Pool::is_gone(size_t member) const {
  const fs::path& path = all_.inputs[member].path;
  try {
    if (version_of(path) == versions_[member]) return false;
    open_checkpoint(path, Scope::weights);
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return true;
  }
  fail(ErrorKind::io, "{} changed during the search. Run it again: the other scores are kept",
       quote(path.native()));
}

}  // namespace ckavg
