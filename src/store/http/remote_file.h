// Reads a file on a server by range requests, and makes sure that all ranges are of one version.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "store/http/client.h"
#include "store/source.h"

namespace ckavg::http {

/// How many bytes are fetched when a file is opened: enough to tell the format and to hold most
/// configs whole, but few, since a training run may have thousands of files.
constexpr uint64_t kHeadSize = 4096;

/// The interface by which each store makes the requests for one of its files.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  /// Adds the URL and the credentials to `request`, and makes one attempt.
  virtual Response attempt(Request request) = 0;

  /// Throws the Error for a failed response, with advice that is specific to the store.
  [[noreturn]] virtual void refuse(Purpose purpose, const Response& response) = 0;

  /// Returns the file's version, from its first response. `size` is the size of the whole file.
  [[nodiscard]] virtual Version version_in(const Response& response, uint64_t size) const;

  /// Whether the URL always names the same version, so that reads need no condition.
  [[nodiscard]] virtual bool is_immutable() const { return false; }

  /// Whether `attempt` adds its own condition, which fails with 412 once the file is replaced.
  [[nodiscard]] virtual bool pins_version() const { return false; }

  /// Returns the CRC32C of the whole file, if the server reports one. The checksum is verified once
  /// every byte has been read.
  [[nodiscard]] virtual std::optional<uint32_t> crc32c() const { return std::nullopt; }
};

/// A URL that may redirect to a signed URL. The signed URL is reused for as long as it works, since
/// asking for a new one for each range would soon hit a rate limit.
///
/// The Hugging Face Hub signs its redirect for the requested range only. So the signed URL is
/// obtained by a HEAD with no range, and then serves every range.
class Link : public Resource {
 public:
  /// `credentials` is a header for the URL's own origin, or empty. Unless `expects_redirection`,
  /// HEAD is tried only after a signed URL has been refused, because `url` may itself be signed for
  /// GET and would then refuse HEAD.
  Link(std::string url, std::string credentials, bool expects_redirection = false)
      : url_(std::move(url)),
        credentials_(std::move(credentials)),
        expects_redirection_(expects_redirection) {}

  Response attempt(Request request) override;

 private:
  std::optional<Response> attempt_at(const std::string& target, Request request) const;
  Response resolve(const std::string& refused);
  std::string target();

  std::string url_;
  std::string credentials_;
  bool expects_redirection_;
  std::atomic<bool> is_head_useless_ = false;
  std::mutex mutex_;
  std::string target_;
};

/// Opens a remote file by requesting its first bytes. The response also gives the size and version.
SourcePtr open_remote(std::string label, std::unique_ptr<Resource> resource);

/// Whether `source` came from `open_remote`. Such a source has the bytes of the file that its label
/// names, which a source of decompressed bytes, say, does not.
bool is_remote_file(const Source& source);

[[noreturn]] void refuse_as_compressed(Purpose purpose, const std::string& encoding);

/// Returns an ETag from a response or a listing, without its quotes or a "W/" prefix.
std::string bare_tag(std::string_view etag);

}  // namespace ckavg::http
