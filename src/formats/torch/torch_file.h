// Files written by torch.save or torch::pickle_save.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "formats/driver.h"

namespace ckavg::pytorch {

extern const Driver kDriver;

/// Who will read a file of weights.
enum class Loader : uint8_t {
  python,    ///< It gets an OrderedDict, as Python's tools expect.
  libtorch,  ///< It gets a dict, the only mapping that torch::pickle_load reads.

  /// The same, but a dtype that torch::pickle_load lacks is passed off as integers of its size.
  libtorch_raw,
};

/// A zip that holds {"model": the weights} and nothing else, but for `counters`, which are 0.
OutputFile lay_out_weights(std::span<const NamedValue> weights, Loader loader,
                           const std::string& provenance,
                           const std::vector<std::string>& counters = {});

}  // namespace ckavg::pytorch
