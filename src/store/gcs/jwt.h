#pragma once

#include <optional>
#include <string>

namespace ckavg::gcs {

/// Returns a JSON Web Token, signed with RS256. `header` and `claims` are JSON. Returns nullopt if
/// `private_key` is not an RSA key in PEM.
std::optional<std::string> signed_jwt(const std::string& header, const std::string& claims,
                                      const std::string& private_key);

}  // namespace ckavg::gcs
