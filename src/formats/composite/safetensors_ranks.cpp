// torch's HuggingFaceStorageWriter, with save_distributed, has each rank write safetensors:
//
//   shard-RRRRR-model-00001-of-00001.safetensors, where R counts from 1
//
// In each file's metadata, DCP_SHARDING_INFO is JSON: {name: {"saved_offsets": [6, 0]}}. Nothing
// states the whole shapes or the number of ranks, so a tensor's shape is taken to be the smallest
// that contains all its shares.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "codec/json.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"

namespace ckavg::composite {
namespace {

using Share = PartedFolder::Share;

constexpr Format kSafetensorsRanksFormat = {.name = "safetensors-ranks", .is_sharded = true};

const Pattern& rank_files() {
  static const Pattern pattern(R"(shard-(\d+)-model-\d+-of-\d+\.safetensors)");
  return pattern;
}

void add_shares(const PartedFolder& folder, size_t part,
                std::map<std::string, std::vector<Share>>& shares) {
  const Checkpoint& file = folder.part(part);
  const Json offsets = in_file(file.path.native(), [&] {
    return parse_json(text_at(*file.metadata.state, "DCP_SHARDING_INFO").value_or("{}"));
  });
  for (size_t i = 0; i < file.entries.size(); ++i) {
    const std::string& name = file.entries[i].name;
    Share share = folder.share_at({part, i});
    const Json& origin =
        offsets.contains(name) ? at_path(offsets.at(name), "saved_offsets") : offsets;
    if (!origin.is_array() || origin.size() != share.box.origin.size() ||
        !std::ranges::all_of(origin, &Json::is_number_unsigned)) {
      fail(ErrorKind::corrupt, "{} does not say where its share of {} belongs",
           quote(file.path.native()), quote(name));
    }
    share.box.origin = origin.get<Shape>();
    shares[name].push_back(std::move(share));
  }
}

CheckpointPtr open_safetensors_ranks(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kSafetensorsRanksFormat, scope);
  std::map<std::string, std::vector<Share>> shares;
  std::set<uint64_t> ranks;
  for (const auto& [name, numbers] : numbered_names(probe, rank_files())) {
    ranks.insert(numbers.front());
    add_shares(*folder, folder->open_part(name, FolderPart::Use::model), shares);
  }
  try {
    for (const auto& [name, own] : shares) {
      Shape shape(own.front().box.extent.size());
      for (const Share& share : own) {
        const Box& box = share.box;
        for (size_t axis = 0; axis < std::min(shape.size(), box.extent.size()); ++axis) {
          shape[axis] = std::max(shape[axis], checked_add(box.origin[axis], box.extent[axis]));
        }
      }
      folder->add_tensor(name, folder->entry(own.front().stored).tensor()->dtype(), shape, own);
    }
  } catch (const Error&) {
    // A rank that only replicates another's shares writes no file. So a gap in the rank numbers is
    // reported only when a tensor could not be assembled.
    for (uint64_t rank = 1; rank < *ranks.rbegin(); ++rank) {
      if (ranks.contains(rank)) continue;
      fail_for_missing_rank(probe.path, rank - 1, fmt::format("shard-{:05}-model-*", rank));
    }
    throw;
  }
  folder->config_folder = probe.path;
  folder->finish();
  return folder;
}

bool is_safetensors_ranks(const Probe& probe) {
  return probe.has_name_like("shard-") && !numbered_names(probe, rank_files()).empty();
}

}  // namespace

const Driver kSafetensorsRanks = {.recognises = is_safetensors_ranks,
                                  .open = open_safetensors_ranks,
                                  .read_metadata = [](const Probe& probe) {
                                    return folder_metadata(probe.path, kSafetensorsRanksFormat);
                                  }};

}  // namespace ckavg::composite
