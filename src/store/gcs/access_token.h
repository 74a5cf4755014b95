// Google's application default credentials.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ckavg::gcs {

struct AccessToken {
  std::string text;
  std::string quota_project;    ///< The project that a user's requests count against. May be empty.
  int64_t expires = INT64_MAX;  ///< In seconds since 1970.

  bool operator==(const AccessToken&) const = default;
};

/// Looks for a token where Google's libraries do: in the credentials file, and else at the metadata
/// server. Returns nullopt if there is none, and requests are then anonymous, which a public bucket
/// accepts. Throws if the file exists but yields no token, since falling back would act under the
/// machine's identity.
std::optional<AccessToken> find_access_token();

}  // namespace ckavg::gcs
