// Behaviour that other tools' flags need beyond the public options. Only the command line uses it.
#pragma once

#include <optional>

#include "ckavg/weights.h"
#include "compat/tool_series.h"

namespace ckavg {

struct CompatMode {
  /// If set, the inputs are chosen as the other tool would choose them.
  std::optional<Series> series;

  /// Write THUMT's folder: average-0 or average-0.pt at step 0, and the run's *.json.
  bool thumt_layout = false;

  /// fairseq's script averages the model and nothing else, so its flags leave an EMA unaveraged.
  bool fairseq_flags = false;
};

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const CompatMode& mode);

AverageResult read_weights(const std::vector<std::filesystem::path>& inputs, WeightSink& sink,
                           const AverageOptions& options, const CompatMode& mode);

}  // namespace ckavg
