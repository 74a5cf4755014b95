// Megatron saves iter_0000500, as a distributed checkpoint or with a folder for each rank, and then
// writes 500 into the run's latest_checkpointed_iteration.txt. It stores no scores.

#include <nlohmann/json.hpp>

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_megatron(const Evidence& evidence) {
  if (evidence.format != "distributed") return evidence.format == "megatron-ranks";
  return read_json_if_sound(evidence.path / "metadata.json").contains("sharded_backend");
}

std::string read_megatron_latest(const std::filesystem::path& run) {
  const std::optional<int64_t> iteration = tracked_iteration(run);
  return iteration ? fmt::format("iter_{:07}", *iteration) : "";
}

}  // namespace

extern const Profile kMegatron = {.name = "megatron",
                                  .recognises = is_megatron,
                                  .names = {{numbered, R"(iter_(\d+))", {step}}},
                                  .without_masters = "with --no-load-optim or --finetune",
                                  .read_latest = read_megatron_latest};

}  // namespace ckavg
