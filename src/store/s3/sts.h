// Requests to AWS's Security Token Service, which issues a role's temporary keys.
#pragma once

#include <string>

#include "store/http/transport.h"
#include "store/s3/aws_config.h"

namespace ckavg::s3 {

/// Returns keys for the profile's `role_arn`. Signs the request with the keys `source`.
http::AwsKeys assume_role(const AwsConfig& config, const AwsProfile& profile,
                          const http::AwsKeys& source);

/// Like `assume_role`, but authenticates with an OpenID token in a file, as a pod in Kubernetes
/// does.
http::AwsKeys assume_role_with_token(const AwsConfig& config, const AwsProfile& profile,
                                     const std::string& token_file);

}  // namespace ckavg::s3
