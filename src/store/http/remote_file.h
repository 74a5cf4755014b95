// A file on a server, read by ranges that are all of one version.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "store/http/client.h"
#include "store/source.h"

namespace ckavg::http {

/// How much of a file is fetched on opening it. That is enough to tell the format, and holds most
/// configs whole. A run may have thousands of files.
constexpr uint64_t kHeadSize = 4096;

/// How a store asks for one of its files.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  /// One attempt at a request, to which this adds the URL and the credentials.
  virtual Response attempt(Request request) = 0;

  /// Throws, with the store's own advice.
  [[noreturn]] virtual void refuse(Purpose purpose, const Response& response) = 0;

  /// The version that the file's first response shows, with `size` in place of its length.
  [[nodiscard]] virtual Version version_in(const Response& response, uint64_t size) const;

  /// True if its address is that of one version for good, so that reads need no condition.
  [[nodiscard]] virtual bool is_immutable() const { return false; }

  /// True if `attempt` adds a condition of its own, which gives 412 once the file is replaced.
  [[nodiscard]] virtual bool pins_version() const { return false; }

  /// The CRC32C of the whole file, if the server states it. It is verified once every byte has been
  /// read.
  [[nodiscard]] virtual std::optional<uint32_t> crc32c() const { return std::nullopt; }
};

/// A URL that may redirect to a signed one. That is used for as long as it works, since asking for
/// another one for each range would soon meet a limit on requests.
///
/// The Hub signs its redirection for the range that was asked. So the signed URL is asked for by a
/// HEAD with no range, and then serves every range.
class Link : public Resource {
 public:
  /// `credentials` is a header for the URL's own origin, or empty. Unless `expects_redirection`,
  /// HEAD is tried only once a signed URL has been refused: a URL that is signed for GET refuses
  /// it.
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

/// Asks for the file's first bytes, which also gives its size and its version.
SourcePtr open_remote(std::string label, std::unique_ptr<Resource> resource);

[[noreturn]] void refuse_as_compressed(Purpose purpose, const std::string& encoding);

/// The ETag of a response or a listing, without its quotes.
std::string bare_tag(std::string_view etag);

}  // namespace ckavg::http
