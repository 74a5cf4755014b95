// Files written by torch.save or torch::pickle_save.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "formats/driver.h"
#include "formats/torch/catalog.h"

namespace ckavg::pytorch {

extern const Driver kDriver;

/// A callback that can inspect a file's pickle and the catalog of its tensors before both are
/// freed.
using PickleCallback = std::function<void(const pickle::Graph&, const Catalog&)>;

/// Opens one rank's file of a checkpoint. The entry for a DTensor is then this rank's share.
CheckpointPtr open_rank_file(const SourcePtr& file, Scope scope, const PickleCallback& on_pickle);

/// Opens the zip that occupies `size` bytes of `file`, from offset `start`.
CheckpointPtr open_zip_within(const SourcePtr& file, uint64_t start, uint64_t size, Scope scope);

/// The program that will load a weights-only file.
enum class Loader : uint8_t {
  python,    ///< Gets an OrderedDict, as Python's tools expect.
  libtorch,  ///< Gets a dict, the only mapping that torch::pickle_load reads.

  /// Like `libtorch`, but a dtype that torch::pickle_load lacks is labelled as the integer type of
  /// the same size.
  libtorch_raw,
};

/// Lays out a zip whose top-level object is the state dict of `weights`.
OutputFile lay_out_state_dict(std::span<const NamedValue> weights, const std::string& provenance);

/// Lays out a zip that holds {"model": weights}, plus a top-level key with the value 0 for each of
/// `counters`.
OutputFile lay_out_weights(std::span<const NamedValue> weights, Loader loader,
                           const std::string& provenance,
                           const std::vector<std::string>& counters = {});

}  // namespace ckavg::pytorch
