// The drivers for checkpoints that are folders of other checkpoints (see parted_folder.h). Each
// layout is described at the top of its own source file in this folder.
#pragma once

#include "formats/driver.h"

namespace ckavg::composite {

extern const Driver kDeepSpeed;
extern const Driver kTrainerFolder;
extern const Driver kMegatronRanks;
extern const Driver kVerlRanks;
extern const Driver kVerlStep;
extern const Driver kSafetensorsRanks;
extern const Driver kSpeechBrain;
extern const Driver kNemoFolder;
extern const Driver kSavedModel;

/// Opens a DeepSpeed tag (the folder of one save) that lies within a trainer's folder. Unlike
/// `kDeepSpeed`, adds no file "latest" to the output, since the enclosing folder has its own.
CheckpointPtr open_deepspeed_tag(const Probe& probe, Scope scope);

}  // namespace ckavg::composite
