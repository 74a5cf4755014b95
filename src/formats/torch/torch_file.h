// Files written by torch.save or torch::pickle_save.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "formats/driver.h"
#include "formats/torch/catalog.h"

namespace ckavg::pytorch {

extern const Driver kDriver;

/// Is shown a file's pickle and what was found in it, before those are let go.
using Look = std::function<void(const pickle::Graph&, const Catalog&)>;

/// Opens one rank's file of a checkpoint. The entry for a DTensor is then this rank's share.
CheckpointPtr open_rank_file(const SourcePtr& file, Scope scope, const Look& look);

/// Opens the zip that takes `size` bytes of `file` from `start`.
CheckpointPtr open_zip_within(const SourcePtr& file, uint64_t start, uint64_t size, Scope scope);

/// Who will read a file of weights.
enum class Loader : uint8_t {
  python,    ///< It gets an OrderedDict, as Python's tools expect.
  libtorch,  ///< It gets a dict, the only mapping that torch::pickle_load reads.

  /// The same, but a dtype that torch::pickle_load lacks is passed off as integers of its size.
  libtorch_raw,
};

/// A zip that holds the weights as one state dict, and nothing around it.
OutputFile lay_out_state_dict(std::span<const NamedValue> weights, const std::string& provenance);

/// A zip that holds {"model": the weights} and nothing else, but for `counters`, which are 0.
OutputFile lay_out_weights(std::span<const NamedValue> weights, Loader loader,
                           const std::string& provenance,
                           const std::vector<std::string>& counters = {});

}  // namespace ckavg::pytorch
