// Collects diagnostics in an AverageResult, and converts the result to and from the JSON of --json.
// docs/cli.md lists the fields.
#pragma once

#include <vector>

#include "base/diagnostics.h"
#include "ckavg/average.h"
#include "codec/json.h"

namespace ckavg {

/// Adds each of `found` to `result.diagnostics`, and its message to `warnings` or `notes`. Skips
/// duplicates, and demotes the warnings in `options.allow` to notes.
void report_in(AverageResult& result, const Diagnostics& found, const RunOptions& options);

/// Throws if the result has a warning and the options are strict.
void enforce_strictness(const AverageResult& result, const RunOptions& options);

OrderedJson to_json(const std::vector<Diagnostic>& diagnostics);
OrderedJson to_json(const std::vector<TensorSet>& sets);
OrderedJson to_json(const AverageResult& result);
AverageResult result_from_json(const Json& fields);

}  // namespace ckavg
