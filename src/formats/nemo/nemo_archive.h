// NeMo's NAME.nemo is a tar of model_config.yaml, perhaps a tokenizer, and model_weights.ckpt,
// which is a state dict that torch.save wrote. That member is read where it is.
#pragma once

#include "formats/driver.h"
#include "formats/writer.h"

namespace ckavg::nemo {

constexpr Format kFormat = {.name = "nemo", .suffix = ".nemo"};

extern const Driver kDriver;

/// For a donor of another format, such as the .ckpt that Lightning saves during training. The
/// output is the archive that NeMo saved beside it, with the average in the place of its weights.
Writer writer_by_neighbour(const Checkpoint& donor, const std::filesystem::path& output);

}  // namespace ckavg::nemo
