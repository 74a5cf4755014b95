#pragma once

#include <filesystem>
#include <vector>

#include "ckavg/options.h"
#include "select/run.h"

namespace ckavg {

/// The files that fairseq's script would consider for `selection.series`, going by names alone as
/// it does. If there are fewer than `selection` needs, the error names the flag that would match.
Run scan_fairseq_series(const std::vector<std::filesystem::path>& inputs,
                        const Selection& selection);

}  // namespace ckavg
