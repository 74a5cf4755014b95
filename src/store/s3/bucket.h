// S3's requests, for one bucket.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/http/client.h"
#include "store/store.h"

namespace ckavg::s3 {

/// Runs before each attempt at a write, and throws if the writer has lost its lock. May be empty.
using Guard = std::function<void()>;

/// Each upload puts a text of its own in this header, which is stored with the object.
constexpr const char* kMarkHeader = "x-amz-meta-ckavg-upload";

struct MarkedVersion {
  Version version;
  std::string mark;  ///< Empty if ckavg did not write the object.
};

struct Call {
  std::string key;                           ///< Empty for the bucket itself.
  std::map<std::string, std::string> query;  ///< Sorted, as a signature needs it.
  http::Request request;                     ///< All but its URL and its signature.
  Guard guard;
};

struct Listing {
  std::map<std::string, Version> objects;  ///< By what follows the prefix in their keys.
  std::vector<std::string> folders;
  bool is_whole = true;
};

enum class Depth : uint8_t {
  first_object,
  first_page,  ///< Of the prefix's own objects and folders.
  children,
  all_below,
};

class Bucket {
 public:
  /// Takes the endpoint and the region from the environment, or else from AWS's config file.
  explicit Bucket(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }

  /// "s3://bucket/key".
  [[nodiscard]] std::string url_of(const std::string& key) const;

  /// One attempt. It learns the bucket's region on the way, and marks what S3 says is transient.
  http::Response attempt(const Call& call);

  /// One attempt, and a second if the server refuses the form of the first. `call` becomes what
  /// was last sent.
  http::Response attempt_adapting(Call& call);

  /// Makes attempts until one is not transient. `action` is for the message.
  http::Response send(std::string_view action, const Call& call);

  /// Throws, and says what to set.
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response) const;
  [[noreturn]] void refuse(std::string_view action, const std::string& key,
                           const http::Response& response) const;

  /// `prefix` is empty or ends in a slash.
  Listing list(const std::string& prefix, Depth depth);

  /// Empty if there is no such object.
  std::optional<MarkedVersion> head(const std::string& key);

  SourcePtr open(const std::string& key, std::string label);

  /// False if the object is another version than `seen`. One that is gone already counts as
  /// deleted.
  [[nodiscard]] bool erase(const std::string& key, const Version& seen, const Guard& guard);

  /// Deletes any version. This is only for a key that nobody else would write.
  void discard(const std::string& key);

  /// Whether some request has succeeded, which shows that the keys are right.
  [[nodiscard]] bool has_let_in() const { return has_let_in_; }

 private:
  [[nodiscard]] std::string address_of(const Call& call, const std::string& region) const;
  void add_page(const http::XmlElement& page, const std::string& prefix, Listing& listing) const;

  std::string name_;
  std::string endpoint_;  // Empty for AWS itself.
  std::mutex mutex_;
  std::string region_;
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

Version version_of(const http::Response& response, uint64_t size);

}  // namespace ckavg::s3
