// With FSDP, each of verl's W ranks saves its own state dict, whose values are DTensors:
//
//   model_world_size_W_rank_R.pt, and the same for optim_ and extra_state_
//   huggingface/     the config and the tokenizer, and on request the whole weights too
//   lora_adapter/    if it trains one
//
// In reinforcement learning, these files are in global_step_N/actor, perhaps beside a critic.

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/open.h"
#include "formats/torch/torch_file.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

using Share = PartedFolder::Share;
using Shardings = std::map<size_t, pytorch::Sharding>;  // By entry.

constexpr Format kVerlFormat = {.name = "verl", .is_sharded = true};

const Pattern& verl_model_files() {
  static const Pattern pattern(R"(model_world_size_(\d+)_rank_(\d+)\.pt)");
  return pattern;
}

// Returns the names of the model files, in rank order. Throws if a rank is missing.
std::vector<std::string> list_ranks(const Probe& probe) {
  const auto found = numbered_names(probe, verl_model_files());
  const uint64_t count = found.begin()->second.front();
  std::vector<std::string> names;
  for (uint64_t rank = 0; rank < count; ++rank) {
    names.push_back(fmt::format("model_world_size_{}_rank_{}.pt", count, rank));
    if (!found.contains(names.back())) fail_for_missing_rank(probe.path, rank, names.back());
  }
  if (found.size() != count) {
    fail(ErrorKind::corrupt, "{} has the files of two saves, by different numbers of ranks",
         quote(probe.path.native()));
  }
  return names;
}

// Returns the position of each rank's share in the whole tensor. Along each axis, a share starts
// where the preceding shares end.
std::vector<Share> place_shares(const PartedFolder& folder, const std::vector<Shardings>& ranks,
                                size_t entry) {
  const size_t axes = ranks.front().at(entry).whole.size();
  std::vector<Share> shares;
  // For each axis: maps a shard's number along that axis to the index at which the shard starts.
  std::vector<std::map<uint64_t, uint64_t>> starts(axes);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const Shape& extent = shares.emplace_back(folder.share_at({rank, entry})).box.extent;
    if (extent.size() != axes || ranks[rank].at(entry).whole != ranks.front().at(entry).whole) {
      fail(ErrorKind::corrupt, "the ranks of {} disagree on the shape of {}",
           quote(folder.path.native()), quote(folder.entry({rank, entry}).name));
    }
    for (const auto& [axis, coordinate] : ranks[rank].at(entry).cuts) {
      starts[axis][coordinate] = extent[axis];
    }
  }
  for (std::map<uint64_t, uint64_t>& along : starts) {
    uint64_t end = 0;
    for (auto& [coordinate, start] : along) end = checked_add(end, std::exchange(start, end));
  }
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const auto& [axis, coordinate] : ranks[rank].at(entry).cuts) {
      shares[rank].box.origin[axis] = starts[axis][coordinate];
    }
  }
  return shares;
}

// Ranks that replicate a share have the same box. Only the first replica is read, and all are
// written.
void add_tensor(PartedFolder& folder, const std::string& name, const Shape& shape,
                std::vector<Share> shares) {
  std::set<std::pair<Shape, Shape>> boxes;
  std::vector<Share> read;
  std::erase_if(shares, [&](const Share& share) {
    const bool is_new = boxes.emplace(share.box.origin, share.box.extent).second;
    if (is_new) read.push_back(share);
    return is_new;
  });
  const DType dtype = folder.entry(read.front().stored).tensor()->dtype();
  const size_t tensor = folder.add_tensor(name, dtype, shape, read);
  for (const Share& replica : shares) folder.add_copy(tensor, replica);
}

void add_tensors(PartedFolder& folder, std::vector<Shardings>& ranks) {
  const std::vector<Entry>& first = folder.part(0).entries;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const Checkpoint& file = folder.part(rank);
    if (!std::ranges::equal(file.entries, first, {}, &Entry::name, &Entry::name)) {
      fail(ErrorKind::corrupt, "{} does not hold the same tensors as the first rank",
           quote(file.path.native()));
    }
    for (size_t i = 0; i < first.size(); ++i) {
      if (first[i].role == Role::weight && !first[i].is_under("")) {
        fail(ErrorKind::unsupported,
             "{} holds ShardedTensors or other objects in the place of DTensors. Join each "
             "checkpoint's shards with verl's model merger, and average those",
             quote(file.path.native()));
      }
      // A plain tensor, such as a buffer, is whole on every rank.
      ranks[rank].try_emplace(i, pytorch::Sharding{.whole = folder.share_at({rank, i}).box.extent});
    }
  }
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i].role != Role::weight) continue;
    add_tensor(folder, first[i].name, ranks.front().at(i).whole, place_shares(folder, ranks, i));
  }
}

CheckpointPtr open_ranks(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kVerlFormat, scope);
  const std::vector<std::string> names = list_ranks(probe);
  std::vector<FolderPart> parts(names.size());
  std::vector<Shardings> ranks(names.size());
  for_each_waiting(names.size(), [&](size_t rank) {
    const auto on_pickle = [&](const pickle::Graph& /*graph*/, const pytorch::Catalog& catalog) {
      ranks[rank] = catalog.shardings;
    };
    const SourcePtr file = open_input(probe.path / names[rank]);
    parts[rank] = {.name = names[rank],
                   .checkpoint = pytorch::open_rank_file(file, scope, on_pickle),
                   .file = file};
  });
  for (FolderPart& part : parts) folder->add_part(std::move(part));
  add_tensors(*folder, ranks);
  for (const char* name : {"huggingface", "lora_adapter"}) {
    if (looks_like_checkpoint(probe.path / name)) folder->open_part(name, FolderPart::Use::further);
  }
  folder->config_folder = probe.path / "huggingface";
  folder->finish();
  return folder;
}

bool has_ranks(const Probe& probe) {
  return probe.has_name_like("model_world_size_") &&
         !numbered_names(probe, verl_model_files()).empty();
}

CheckpointPtr open_step(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kVerlFormat, scope);
  folder->take_model(folder->open_part("actor", FolderPart::Use::model), {});
  if (probe.has("critic")) folder->open_part("critic", FolderPart::Use::further);
  folder->finish();
  return folder;
}

bool is_step(const Probe& probe) {
  return probe.has("actor") && has_ranks(probe_path(probe.path / "actor"));
}

Metadata read_verl_metadata(const Probe& probe) { return folder_metadata(probe.path, kVerlFormat); }

}  // namespace

const Driver kVerlRanks = {
    .recognises = has_ranks, .open = open_ranks, .read_metadata = read_verl_metadata};
const Driver kVerlStep = {
    .recognises = is_step, .open = open_step, .read_metadata = read_verl_metadata};

}  // namespace ckavg::composite
