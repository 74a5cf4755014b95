// How the result of an average is shown.
#pragma once

#include "ckavg/average.h"
#include "cli/console.h"

namespace ckavg::cli {

OrderedJson to_json(const AverageResult& result);

/// The warnings and the summary, on standard error.
void summarise(const AverageResult& result, bool written, Console& console);

/// The summary, and then the result on standard output.
void report(const AverageResult& result, bool written, Console& console);

}  // namespace ckavg::cli
