// Sends requests to Google Cloud Storage's JSON API, for one bucket.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <string>

#include "store/gcs/access_token.h"
#include "store/gcs/json_fields.h"
#include "store/http/client.h"
#include "store/http/renewing.h"
#include "store/object/bucket.h"

namespace ckavg::gcs {

using Query = std::map<std::string, std::string>;

struct Call {
  std::string path;  ///< Encoded, and from the server's root.
  Query query;
  http::Request request;  ///< All but its URL and its token.
  objects::Guard guard;
};

/// What the server says of an object. The version's tag is the object's generation.
struct Metadata : objects::MarkedVersion {
  std::string crc32c;  ///< In Base64.
  std::string encoding;
  std::optional<std::chrono::seconds> age;

  static Metadata of(const Json& resource);
};

/// The key of the custom metadata that holds an upload's mark.
constexpr const char* kMarkField = "ckavg-upload";

class Client {
 public:
  explicit Client(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::string url_of(const std::string& key) const;
  [[nodiscard]] bool has_let_in() const { return has_let_in_; }

  /// The path of an object, or with no key that of the bucket's objects.
  [[nodiscard]] std::string path_of(const std::string& key = "") const;

  /// One attempt, and a second with a new token if the server rejects the first.
  http::Response attempt(const Call& call);

  /// Makes attempts until one is not transient. `action` and `key` are for the message.
  http::Response send(std::string_view action, const std::string& key, const Call& call);

  /// Throws, and says what to set.
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response);
  [[noreturn]] void refuse(std::string_view action, const std::string& key,
                           const http::Response& response);

  /// Empty if there is no such object.
  std::optional<Metadata> describe(const std::string& key);

  /// Writes a whole object by one request, if the key is as `seen`.
  http::Response insert(const std::string& key, std::string_view bytes, const std::string& mark,
                        const std::optional<Version>& seen, const objects::Guard& guard);

  /// False if a condition in `query` failed. An object that is gone already counts as deleted.
  bool erase(const std::string& key, Query query, const objects::Guard& guard);

 private:
  std::string name_;
  std::string origin_;
  std::string user_project_;
  http::Renewing<AccessToken> token_;
  std::atomic<bool> has_let_in_ = false;
};

/// The query by which a request succeeds only on the version that was seen, or only on nothing.
Query condition_of(const std::optional<Version>& seen);

/// The metadata of a new object. The server rejects bytes that do not have the checksum, unless
/// that is empty.
Json new_resource(const std::string& mark, const std::string& crc32c);

}  // namespace ckavg::gcs
