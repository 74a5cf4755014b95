#include "select/listed.h"

#include <algorithm>

#include "base/text.h"
#include "formats/open.h"
#include "select/account.h"
#include "select/candidates.h"
#include "select/names.h"

namespace ckavg {
namespace {

using Members = std::vector<Member>;

void check_order(const Members& members, Diagnostics& found) {
  const auto goes_back = [](const Member& a, const Member& b) {
    const std::partial_ordering stored = compare_stored(a, b);
    return stored > 0 || (!(stored < 0) && compare_progress(a, b) > 0);
  };
  const auto newer = std::ranges::adjacent_find(members, goes_back);
  if (newer == members.end()) return;
  found.add(
      Code::input_order,
      "{} is listed before {}, which is older. The weighting goes by the order of the list, so the "
      "newest input does not get the weight meant for it. List them oldest first, or add --last {}",
      quote(newer->path.native()), quote(std::next(newer)->path.native()), members.size());
}

void check_ranks(const Members& members, Diagnostics& found) {
  const auto are_ranks = [](const Member& a, const Member& b) {
    return a.name.has_rank && a.folder == b.folder && a.name.scheme == b.name.scheme &&
           a.name.order == b.name.order && a.name.identity != b.name.identity;
  };
  const auto first = std::ranges::adjacent_find(members, are_ranks);
  if (first == members.end()) return;
  found.add(Code::ranks_averaged,
            "{} and {} are named as two ranks' shares of one model. If they are, their mean is not "
            "a usable model",
            quote(first->path.native()), quote(std::next(first)->path.native()));
}

}  // namespace

std::optional<int64_t> step_of(const std::filesystem::path& path, const Facts& facts) {
  if (facts.step) return facts.step;
  const std::string text = checkpoint_name(path);
  const Name name = read_name(text, *facts.profile);
  if (name.step || name.epoch) return name.step ? name.step : name.epoch;
  // An unlabelled number counts only in a name such as "ckpt_50.pt", and not in "resnet_50.pt".
  const bool counts = contains(lowercase(text), "checkpoint") || contains(lowercase(text), "ckpt");
  return counts ? name.count : std::nullopt;
}

Diagnostics check_listed(std::span<const CheckpointPtr> inputs, std::span<const Facts> facts,
                         bool order_matters) {
  Diagnostics found;
  std::vector<std::filesystem::path> paths;
  for (const CheckpointPtr& input : inputs) paths.push_back(input->path);
  Members members = name_listed(paths);
  for (size_t i = 0; i < members.size(); ++i) {
    members[i].facts = facts[i];
    check_complete(paths[i], *facts[i].profile, found);
  }
  if (order_matters) check_order(members, found);
  check_ranks(members, found);
  if (inputs.size() == 1 && !inputs.front()->inner_checkpoints.empty()) {
    found.add(
        Code::run_as_input,
        "{} is a run, and only its final model is taken, as an average of one. To average its "
        "checkpoints, add --last N or --best N",
        quote(paths.front().native()));
  }
  return found;
}

}  // namespace ckavg
