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

/// The metadata that holds an upload's mark.
constexpr const char* kMarkHeader = "x-amz-meta-ckavg-upload";

struct Call {
  std::string key;                           ///< Empty for the bucket itself.
  std::map<std::string, std::string> query;  ///< Sorted, as a signature needs it.
  http::Request request;                     ///< All but its URL and its signature.
  Guard guard;
};

/// How an upload's CRC32 is sent, from the best way to the one that every server accepts.
enum class Checksums : uint8_t {
  full_object,  ///< With each part, and for the whole at the end.
  composite,    ///< With each part only. R2 has no more than this.
  none,
};

class Client {
 public:
  /// Takes its settings from the environment, or else from AWS's config file.
  explicit Client(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }

  /// "s3://bucket/key".
  [[nodiscard]] std::string url_of(const std::string& key) const;

  /// One attempt. It learns the bucket's region on the way, and marks what S3 says is transient.
  http::Response attempt(const Call& call);

  /// One attempt, and more in other forms if the server refuses the form of the first.
  http::Response attempt_adapting(const Call& call);

  /// Makes attempts until one is not transient. `action` is for the message.
  http::Response send(std::string_view action, const Call& call);

  /// Throws, and says what to set.
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response);
  [[noreturn]] void refuse(std::string_view action, const std::string& key,
                           const http::Response& response);

  /// The best way that neither the user nor the server has ruled out.
  [[nodiscard]] Checksums checksums() const { return checksums_; }
  void settle_for(Checksums accepted) { checksums_ = std::max(checksums(), accepted); }

  /// Whether the server has refused a condition on a write, which then went without it.
  [[nodiscard]] bool has_refused_condition() const { return has_refused_condition_; }

  /// Whether some request has succeeded, which shows that the keys are right.
  [[nodiscard]] bool has_let_in() const { return has_let_in_; }

 private:
  [[nodiscard]] std::string address_of(const Call& call, const std::string& region) const;
  http::Response exchange(const Call& call, const std::string& region);
  http::Response attempt_in_form_of_etag(Call call);
  std::string right_region(const http::Response& response, const std::string& used);

  std::string name_;
  std::string endpoint_;  // Empty for AWS itself.
  std::string certificates_;
  bool is_name_in_host_ = false;
  std::vector<std::string> common_headers_;
  std::vector<std::string> creation_headers_;  // For the requests that start a new object.
  http::Renewing<http::AwsKeys> keys_{find_keys};

  // The server's answers change these.
  std::mutex mutex_;
  std::string region_;
  std::atomic<Checksums> checksums_ = Checksums::full_object;
  std::atomic<bool> needs_bare_etags_ = false;
  std::atomic<bool> has_refused_condition_ = false;
  std::atomic<bool> has_let_in_ = false;
};

/// Such as "NoSuchKey". Empty if the response is no error of S3's.
std::string error_code(const http::Response& response);

/// The header by which a write succeeds only over the version that was seen, or only over nothing.
std::string condition_of(const std::optional<Version>& seen);

/// Whether a conditional write failed for its condition.
bool is_conflict(const http::Response& response);

/// Whether the server says that it lacks a feature that the request uses.
bool is_not_implemented(const http::Response& response);

}  // namespace ckavg::s3
