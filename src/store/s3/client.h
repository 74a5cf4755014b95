// Sends S3's requests to one bucket: where they go, how they are signed, and what a refusal means.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/http/client.h"
#include "store/http/renewing.h"
#include "store/object/bucket.h"
#include "store/s3/credentials.h"

namespace ckavg::s3 {

using objects::Guard;

/// The header that holds an upload's mark (see `objects::MarkedVersion`).
constexpr const char* kMarkHeader = "x-amz-meta-ckavg-upload";

struct Call {
  std::string key;                           ///< Empty for the bucket itself.
  std::map<std::string, std::string> query;  ///< Sorted, as a signature needs it.
  http::Request request;                     ///< The client adds the URL and the signature.
  Guard guard;
};

/// How an upload's CRC32 is sent, from the best way to the one that every server accepts.
enum class Checksums : uint8_t {
  full_object,  ///< With each part, and for the whole at the end.
  composite,    ///< With each part only. This is all that Cloudflare R2 supports.
  none,
};

class Client {
 public:
  /// Takes the settings from the environment, or else from AWS's config file.
  explicit Client(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }

  /// Returns "s3://bucket/key".
  [[nodiscard]] std::string url_of(const std::string& key) const;

  /// Makes one attempt, and a second if the response names another region for the bucket. Marks
  /// S3's retryable errors as transient.
  http::Response attempt(const Call& call);

  /// Like `attempt`, but retries without a checksum or a condition that the server does not
  /// implement, or with an unquoted ETag.
  http::Response attempt_adapting(const Call& call);

  /// Calls `attempt_adapting`, and retries transient failures. `action` is for the error message.
  http::Response send(std::string_view action, const Call& call);

  /// Throws the Error for a failed response, with advice on which setting to change.
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response);
  [[noreturn]] void refuse(std::string_view action, const std::string& key,
                           const http::Response& response);

  /// Returns the best checksum mode that neither the user nor the server has ruled out.
  [[nodiscard]] Checksums checksums() const { return checksums_; }
  void downgrade_checksums(Checksums accepted) { checksums_ = std::max(checksums(), accepted); }

  /// Whether the server has refused a conditional write, which was then sent without its condition.
  [[nodiscard]] bool has_refused_condition() const { return has_refused_condition_; }

  /// Whether some request has succeeded, which shows that the keys are right.
  [[nodiscard]] bool has_had_success() const { return has_had_success_; }

 private:
  [[nodiscard]] std::string address_of(const Call& call, const std::string& region) const;
  http::Response exchange(const Call& call, const std::string& region);
  http::Response attempt_in_right_region(const Call& call);
  http::Response attempt_with_etag_fallback(Call call);
  std::string right_region(const http::Response& response, const std::string& used);

  std::string name_;
  std::string endpoint_;  // Empty for AWS itself.
  std::string certificates_;
  bool is_name_in_host_ = false;
  std::vector<std::string> common_headers_;
  std::vector<std::string> creation_headers_;  // For the requests that start a new object.
  http::Renewing<http::AwsKeys> keys_{find_keys};

  // These members are updated from the server's responses.
  std::mutex mutex_;
  std::string region_;
  std::atomic<Checksums> checksums_ = Checksums::full_object;
  std::atomic<bool> needs_bare_etags_ = false;
  std::atomic<bool> has_refused_condition_ = false;
  std::atomic<bool> has_had_success_ = false;
};

/// Returns S3's error code, such as "NoSuchKey", or "" if the response is not an S3 error.
std::string error_code(const http::Response& response);

/// Returns the header that makes a write succeed only if the object's version is `seen` or, for
/// nullopt, only if the object does not exist.
std::string condition_of(const std::optional<Version>& seen);

/// Whether a conditional write failed because its condition did not hold.
bool is_conflict(const http::Response& response);

/// Whether the server says that it lacks a feature that the request uses.
bool is_not_implemented(const http::Response& response);

}  // namespace ckavg::s3
