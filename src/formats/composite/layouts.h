// The layouts that are parted folders. Each has a file of its own here, which describes it.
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

/// One of DeepSpeed's tags, as a part of a folder that has its own file "latest".
CheckpointPtr open_deepspeed_tag(const Probe& probe, Scope scope);

}  // namespace ckavg::composite
