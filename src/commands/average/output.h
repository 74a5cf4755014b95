// The step of an average that turns a plan into the layout of the output's files.
#pragma once

#include <string>

#include "ckavg/average.h"
#include "formats/writer.h"
#include "plan/plan.h"

namespace ckavg {

struct PlannedOutput {
  /// In a folder, the last file is the record (ckavg.json), which lists the other files but does
  /// not have their checksums yet.
  Layout layout;

  uint64_t bytes = 0;  ///< The output's final size, with the checksums in the record.
  TensorCounts tensors;
};

/// Lays out the output's files, and writes nothing. `provenance` is the JSON that lists the inputs.
/// The output stores that JSON if its format has room.
PlannedOutput lay_out_output(const Checkpoint& donor, const Plan& plan, const Writer& writer,
                             const Recipe& recipe, const std::string& provenance);

}  // namespace ckavg
