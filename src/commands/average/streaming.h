// Sends an average's weights to a WeightSink in place of writing an output.
#pragma once

#include "ckavg/weights.h"
#include "commands/average/inputs.h"

namespace ckavg {

/// Resolves the options of an average whose weights go to a sink.
Recipe resolve_for_sink(const AverageOptions& options);

/// Does what `read_weights` does, for inputs that are already chosen.
AverageResult stream_weights(const Choice& choice, Recipe recipe, WeightSink& sink);

}  // namespace ckavg
