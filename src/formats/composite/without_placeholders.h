#pragma once

#include <functional>
#include <string_view>

#include "model/checkpoint.h"

namespace ckavg {

/// Opens a checkpoint with `open`, and keeps it without its metadata and without the empty tensors
/// whose names start with `prefix`. Laying out the result opens the checkpoint again, so an output
/// still has everything. The layouts of the opened checkpoint must not refer to that checkpoint,
/// and those of a torch file do not.
///
/// At ZeRO's stage 3, every rank's model file has an empty placeholder for every parameter. With a
/// thousand ranks, their entries would take hundreds of megabytes for each input.
CheckpointPtr without_placeholders(std::function<CheckpointPtr()> open, std::string_view prefix);

}  // namespace ckavg
