#pragma once

#include <optional>

#include "store/http/transport.h"

namespace ckavg::s3 {

/// The keys to sign with now. Without any, requests go unsigned, which a public bucket accepts.
std::optional<http::AwsKeys> current_keys();

}  // namespace ckavg::s3
