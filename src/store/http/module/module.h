// The functions behind the Transport. The module links nothing else of ckavg's.
#pragma once

#include "store/http/transport.h"

namespace ckavg::http {

Response exchange(const Request& request);
std::optional<AwsKeys> find_machine_keys();

}  // namespace ckavg::http
