#include "ckavg/version.h"

namespace ckavg {

std::string_view version() { return CKAVG_VERSION; }

}  // namespace ckavg
