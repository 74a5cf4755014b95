// Chooses checkpoints as the tools that ckavg replaces do, to implement those tools' flags.
#pragma once

#include <filesystem>
#include <vector>

#include "select/selection.h"

namespace ckavg {

/// Which files are candidates. fairseq's script looks only at their names.
enum class Series : uint8_t {
  fairseq_epochs,    ///< checkpoint<epoch>.pt
  fairseq_updates,   ///< checkpoint_<epoch>_<updates>.pt
  fairseq_best,      ///< <anything>_<score>.pt
  tensorflow_state,  ///< The checkpoints that TensorFlow's state file lists, if several.
};

/// Applies `selection` to the files of `series`. If there are too few epoch or update checkpoints,
/// the error names the other flag if that would match some files.
Choice choose_in_series(const std::vector<std::filesystem::path>& inputs,
                        const Selection& selection, Series series);

}  // namespace ckavg
