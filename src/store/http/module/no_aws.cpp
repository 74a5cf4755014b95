// For a build without aws-c-auth, which Debian does not package.

#include "store/http/module/module.h"

namespace ckavg::http {

std::optional<AwsKeys> find_aws_keys() { return std::nullopt; }

std::string aws_profile_setting(const std::string& /*name*/) { return {}; }

}  // namespace ckavg::http
