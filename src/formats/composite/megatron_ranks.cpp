// Megatron's format "torch" has a subfolder for each rank of tensor, pipeline and expert
// parallelism, as far as those are in use:
//
//   mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt   the weights under "model", or "model0", "model1"...
//   mp_rank_TT[_PPP][_EEE]/distrib_optim.pt     the state of a distributed optimizer

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "codec/json.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

constexpr Format kMegatronRanksFormat = {.name = "megatron-ranks"};
constexpr const char* kModelFile = "/model_optim_rng.pt";
constexpr const char* kOptimizerFile = "/distrib_optim.pt";

using Ranks = std::map<std::string, std::vector<uint64_t>>;

Ranks ranks_in(const Probe& probe) {
  static const Pattern folders(R"(mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?)");
  return numbered_names(probe, folders);
}

void check_complete(const Probe& probe, const Ranks& ranks, const Json& state) {
  const auto size_of = [&](std::string_view kind) {
    const std::string key = fmt::format("args/{}_model_parallel_size", kind);
    return static_cast<uint64_t>(std::max<int64_t>(integer_at(state, key).value_or(1), 1));
  };
  uint64_t tensor_ranks = size_of("tensor");
  const uint64_t stages = size_of("pipeline");
  std::set<std::pair<uint64_t, uint64_t>> present;
  std::set<uint64_t> experts;
  for (const auto& [name, numbers] : ranks) {
    tensor_ranks = std::max(tensor_ranks, numbers[0] + 1);
    present.emplace(numbers[0], stages > 1 && numbers.size() > 1 ? numbers[1] : 0);
    experts.insert(numbers.back());
  }
  for (uint64_t stage = 0; stage < stages; ++stage) {
    for (uint64_t rank = 0; rank < tensor_ranks; ++rank) {
      if (present.contains({rank, stage})) continue;
      const std::string suffix = stages > 1 ? fmt::format("_{:03}", stage) : "";
      fail_for_missing_rank(probe.path, rank, fmt::format("mp_rank_{:02}{}", rank, suffix));
    }
  }
  for (uint64_t rank = 1; rank < size_of("expert"); ++rank) {
    if (experts.contains(rank)) continue;
    fail_for_missing_rank(probe.path, rank, fmt::format("mp_rank_*_{:03}", rank));
  }
}

std::vector<std::string> model_keys(const Checkpoint& file) {
  std::vector<std::string> keys;
  while (file.metadata.state->contains(fmt::format("model{}", keys.size()))) {
    keys.push_back(fmt::format("model{}", keys.size()));
  }
  return keys.empty() ? std::vector<std::string>{"model"} : keys;
}

CheckpointPtr open_megatron_ranks(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kMegatronRanksFormat, scope);
  const Ranks ranks = ranks_in(probe);
  folder->has_whole_tensors = ranks.size() == 1;
  for (const auto& [name, numbers] : ranks) {
    if (!is_file(probe.path / (name + kModelFile))) {
      fail_for_missing_rank(probe.path, numbers[0], name + kModelFile);
    }
    const size_t part = folder->open_part(name + kModelFile, FolderPart::Use::model);
    folder->take_model(part, model_keys(folder->part(part)), ranks.size() == 1 ? "" : name + '.');
    if (scope == Scope::whole && is_file(probe.path / (name + kOptimizerFile))) {
      folder->open_part(name + kOptimizerFile, FolderPart::Use::optimizer);
    }
  }
  folder->metadata.state = folder->part(0).metadata.state;
  check_complete(probe, ranks, *folder->metadata.state);
  folder->finish();
  return folder;
}

Metadata read_megatron_ranks_metadata(const Probe& probe) {
  Metadata metadata = folder_metadata(probe.path, kMegatronRanksFormat);
  const std::string first = ranks_in(probe).begin()->first + kModelFile;
  if (is_file(probe.path / first)) metadata.state = ckavg::read_metadata(probe.path / first).state;
  return metadata;
}

bool is_megatron_ranks(const Probe& probe) {
  return probe.has_name_like("mp_rank_") && !ranks_in(probe).empty();
}

}  // namespace

const Driver kMegatronRanks = {.recognises = is_megatron_ranks,
                               .open = open_megatron_ranks,
                               .read_metadata = read_megatron_ranks_metadata};

}  // namespace ckavg::composite
