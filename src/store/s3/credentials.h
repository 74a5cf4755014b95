#pragma once

#include <optional>

#include "store/http/transport.h"

namespace ckavg::s3 {

/// Looks for keys where botocore does, and in its order. With no keys, requests go unsigned, which
/// a public bucket accepts. If a source is configured and fails, this throws: going on to the next
/// source would act under another identity.
std::optional<http::AwsKeys> find_keys();

}  // namespace ckavg::s3
