// How the result of an average is shown.
#pragma once

#include "cli/console.h"
#include "commands/average/result.h"

namespace ckavg::cli {

/// The JSON's "sets" as lines of text.
std::string table_of_sets(const OrderedJson& sets);

/// The warnings and the summary, on standard error.
void summarise(const AverageResult& result, bool written, Console& console);

/// Shows a warning that belongs to no result, unless --allow or --strict makes it a note or an
/// error.
Diagnostic warn_now(Code code, const std::string& message, const RunOptions& options,
                    Console& console);

/// The path or the JSON, on standard output.
void print_result(const AverageResult& result, Console& console);

/// Both.
void report(const AverageResult& result, bool written, Console& console);

/// The same for a command that may have written only a part, or nothing.
void report_average(const AverageResult& result, const std::optional<Part>& part, bool is_dry_run,
                    Console& console);

/// Shows warnings about the command line at once, and keeps them for the JSON result. Throws if the
/// options are strict.
void warn_of_usage(const Diagnostics& found, const RunOptions& options, Console& console);

}  // namespace ckavg::cli
