#pragma once

#include <string_view>

namespace ckavg {

/// Returns the library's version, such as "1.2.3".
std::string_view version();

}  // namespace ckavg
