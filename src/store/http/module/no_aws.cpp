// For a build without aws-c-auth, which Debian does not package.

#include "store/http/module/module.h"

namespace ckavg::http {

std::optional<AwsKeys> find_machine_keys() { return std::nullopt; }

}  // namespace ckavg::http
