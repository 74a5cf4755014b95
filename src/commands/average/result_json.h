// An average's result as --json gives it. docs/cli.md lists the fields.
#pragma once

#include "ckavg/average.h"
#include "codec/json.h"

namespace ckavg {

OrderedJson to_json(const AverageResult& result);
AverageResult result_from_json(const Json& fields);

}  // namespace ckavg
