// What the flags of other tools ask for beyond the public options. Only the command offers it.
#pragma once

#include <optional>

#include "ckavg/average.h"
#include "compat/tool_series.h"

namespace ckavg {

struct CompatMode {
  std::optional<Series> series;

  /// Write THUMT's folder: average-0 or average-0.pt at step 0, and the run's *.json.
  bool thumt_layout = false;

  /// fairseq's script averages the model and nothing else, so its flags do too.
  bool fairseq_flags = false;
};

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const CompatMode& mode);

}  // namespace ckavg
