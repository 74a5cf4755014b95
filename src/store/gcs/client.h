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
  std::string path;  ///< Percent-encoded, and relative to the server's root.
  Query query;
  http::Request request;  ///< The client adds the URL and the token.
  objects::Guard guard;
};

/// An object's metadata, as the server reports it. The version's tag is the object's generation.
struct Metadata : objects::MarkedVersion {
  std::string crc32c;  ///< In Base64.
  std::string encoding;
  std::optional<std::chrono::seconds> age;

  static Metadata of(const Json& resource);

  /// Returns `crc32c` as a number, if the server has reported one.
  [[nodiscard]] std::optional<uint32_t> crc() const;
};

/// The key of the custom metadata that holds an upload's mark (see `objects::MarkedVersion`).
constexpr const char* kMarkField = "ckavg-upload";

class Client {
 public:
  explicit Client(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::string url_of(const std::string& key) const;
  [[nodiscard]] bool has_had_success() const { return has_had_success_; }

  /// Returns the API path of an object or, if `key` is empty, of the bucket's collection of
  /// objects.
  [[nodiscard]] std::string path_of(const std::string& key = "") const;

  /// Makes one attempt, and a second with a new token if the server rejects the first token.
  http::Response attempt(const Call& call);

  /// Sends `call`, and retries transient failures. `action` and `key` are for the error message.
  http::Response send(std::string_view action, const std::string& key, const Call& call);

  /// Throws the Error for a failed response, with advice on which setting to change.
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response);
  [[noreturn]] void refuse(std::string_view action, const std::string& key,
                           const http::Response& response);

  /// Returns the object's metadata, or nullopt if there is no such object.
  std::optional<Metadata> describe(const std::string& key);

  /// Writes a whole object in one request, on the condition `condition_of(seen)`.
  http::Response insert(const std::string& key, std::string_view bytes, const std::string& mark,
                        const std::optional<Version>& seen, const objects::Guard& guard);

  /// Deletes an object. Returns false if a condition in `query` failed. An object that is already
  /// gone counts as deleted.
  bool erase(const std::string& key, Query query, const objects::Guard& guard);

 private:
  std::string name_;
  std::string origin_;
  std::string user_project_;
  http::Renewing<AccessToken> token_;
  std::atomic<bool> has_had_success_ = false;
};

/// Returns the query that makes a request succeed only if the object's version is `seen` or, for
/// nullopt, only if the object does not exist.
Query condition_of(const std::optional<Version>& seen);

/// Returns the metadata for a new object. Unless `crc32c` is empty, the server rejects bytes that
/// do not have that checksum.
Json new_resource(const std::string& mark, const std::string& crc32c);

}  // namespace ckavg::gcs
