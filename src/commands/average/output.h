// The step of an average that turns a plan into the layout of the output's files.
#pragma once

#include <string>

#include "ckavg/average.h"
#include "formats/writer.h"
#include "plan/plan.h"

namespace ckavg {

struct PlannedOutput {
  /// A folder's last file is its record, which lists the other files but lacks their checksums.
  Layout layout;

  uint64_t bytes = 0;  ///< Once the record is complete.
  TensorCounts tensors;
};

/// `provenance` is the record of the inputs, which the output stores where its format has room.
PlannedOutput lay_out_output(const Checkpoint& donor, const Plan& plan, const Writer& writer,
                             const Recipe& recipe, const std::string& provenance);

}  // namespace ckavg
