// Groups the entries of a folder by naming scheme. Only a few entries of each group are examined,
// so that a run of thousands of checkpoints costs only a few reads.
#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "frameworks/profile.h"
#include "select/member.h"

namespace ckavg {

/// Members that are named alike, newest first.
using SchemeGroup = std::vector<Member*>;

/// Sets each `Member::name`, by parsing the names together and then applying the profile's rules.
void assign_names(std::vector<Member>& members, const Profile& profile);

/// Groups the members by `Name::scheme`, with the largest numbered group first. Each unnumbered
/// member is a group of its own. Members of kind `ordinary` are left out.
std::vector<SchemeGroup> group_by_scheme(std::vector<Member>& members);

/// Returns whether `test` holds for any of the three newest members, or for the oldest. The newest
/// alone would not be enough, since it may be half written.
template <typename Test>
bool any_of_sample(const SchemeGroup& group, const Test& test) {
  return std::ranges::any_of(group | std::views::take(3), test) ||
         (group.size() > 3 && test(group.back()));
}

bool are_checkpoints(const SchemeGroup& group);

/// Changes members of kind `average` to numbered or unnumbered if a word such as "avg" is just part
/// of the run's naming. "FedAvg_round_3.pt" is not an earlier average if every checkpoint of the
/// run is named that way.
void reclassify_false_averages(std::vector<Member>& members);

/// Returns the error to report if `path`, or a folder directly in it, is a checkpoint in a layout
/// that ckavg cannot read. An example of such a folder is "checkpoint-500/global_step500".
std::optional<Error> find_unsupported(const std::filesystem::path& path);

}  // namespace ckavg
