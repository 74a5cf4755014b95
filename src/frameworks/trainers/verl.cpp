// verl saves global_step_500, and then writes 500 into the run's latest_checkpointed_iteration.txt.
// It stores no scores.

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

std::string read_verl_latest(const std::filesystem::path& run) {
  const std::optional<int64_t> iteration = tracked_iteration(run);
  return iteration ? fmt::format("global_step_{}", *iteration) : "";
}

}  // namespace

extern const Profile kVerl = {
    .name = "verl",
    .recognises = [](const Evidence& evidence) { return evidence.format == "verl"; },
    .names = {{numbered, R"(global_step_(\d+))", {step}}},
    .read_latest = read_verl_latest};

}  // namespace ckavg
