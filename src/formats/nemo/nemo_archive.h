// NeMo's NAME.nemo is a tar of model_config.yaml, perhaps a tokenizer, and model_weights.ckpt,
// which is a state dict that torch.save wrote. The weights are read in place, without unpacking.
#pragma once

#include "formats/driver.h"
#include "formats/writer.h"

namespace ckavg::nemo {

constexpr Format kFormat = {.name = "nemo", .suffix = ".nemo"};

extern const Driver kDriver;

/// Returns a writer of a .nemo output for inputs in another format, such as the .ckpt files that
/// Lightning saves during training. The output is a copy of the archive that NeMo saved in the same
/// folder as `donor`, with the weights replaced by the average.
Writer writer_from_sibling_archive(const Checkpoint& donor, const std::filesystem::path& output);

}  // namespace ckavg::nemo
