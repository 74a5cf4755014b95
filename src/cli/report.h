// How the result of an average is shown.
#pragma once

#include "cli/console.h"
#include "commands/average/result_json.h"

namespace ckavg::cli {

/// The warnings and the summary, on standard error.
void summarise(const AverageResult& result, bool written, Console& console);

/// The path or the JSON, on standard output.
void print_result(const AverageResult& result, Console& console);

/// Both.
void report(const AverageResult& result, bool written, Console& console);

}  // namespace ckavg::cli
