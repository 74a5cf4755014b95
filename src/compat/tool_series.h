// Chooses checkpoints as the tools that ckavg replaces do, for the sake of their flags.
#pragma once

#include <filesystem>
#include <vector>

#include "select/selection.h"

namespace ckavg {

/// Which files count. fairseq's script goes by names alone.
enum class Series : uint8_t {
  fairseq_epochs,    ///< checkpoint<epoch>.pt
  fairseq_updates,   ///< checkpoint_<epoch>_<updates>.pt
  fairseq_best,      ///< <anything>_<score>.pt
  tensorflow_state,  ///< Those that TensorFlow's state file lists, if it lists several.
};

/// If there are fewer than `selection` needs, the error names the flag that would match.
Choice choose_in_series(const std::vector<std::filesystem::path>& inputs,
                        const Selection& selection, Series series);

}  // namespace ckavg
