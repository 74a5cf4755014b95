#pragma once

#include <optional>

#include "store/http/transport.h"

namespace ckavg::s3 {

/// Looks for keys where botocore does, in the same order. Returns nullopt if there are none, and
/// requests are then unsigned, which a public bucket accepts. Throws if a configured source fails,
/// since falling back to the next source would act under another identity.
std::optional<http::AwsKeys> find_keys();

}  // namespace ckavg::s3
