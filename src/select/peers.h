// The entries of a folder, grouped by how they are named. A few of each group stand for the rest,
// so that a run of thousands of checkpoints costs only a few reads.
#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "frameworks/profile.h"
#include "select/member.h"

namespace ckavg {

/// Members that are named alike, newest first.
using Peers = std::vector<Member*>;

/// Reads the members' names together, and by the profile's rules.
void assign_names(std::vector<Member>& members, const Profile& profile);

/// The largest numbered group comes first. An unnumbered member is a group of its own.
std::vector<Peers> group_by_scheme(std::vector<Member>& members);

/// Tests the newest few and the oldest, since the newest may be half written.
template <typename Test>
bool any_of_a_few(const Peers& group, const Test& test) {
  return std::ranges::any_of(group | std::views::take(3), test) ||
         (group.size() > 3 && test(group.back()));
}

bool are_checkpoints(const Peers& group);

/// "FedAvg_round_3.pt" is no earlier average if every checkpoint of the run is named so. This gives
/// such members the kind that they would have without the word.
void forget_words_for_an_average(std::vector<Member>& members);

/// The refusal, if `path` or a folder directly in it is a checkpoint in a layout that ckavg cannot
/// read, as in "checkpoint-500/global_step500".
std::optional<Error> find_unsupported(const std::filesystem::path& path);

}  // namespace ckavg
