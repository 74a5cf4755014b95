#include "store/http/remote_file.h"

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/context.h"
#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "store/download_cache.h"
#include "store/fetch.h"
#include "store/http/url.h"

namespace ckavg::http {
namespace {

struct ContentRange {
  uint64_t start;
  uint64_t size;
  uint64_t total;
};

std::optional<ContentRange> range_of(const Response& response) {
  static const Pattern form(R"(bytes (\d{1,18})-(\d{1,18})/(\d{1,18}))");
  const auto groups = form.match(response.header("content-range").substr(0, 100));
  // rclone sends a range with the status 200.
  if (response.status / 100 != 2 || !groups) return std::nullopt;
  const auto number = [&](size_t i) {
    return static_cast<uint64_t>(*parse_integer(groups->at(i)));
  };
  if (number(0) > number(1) || number(1) >= number(2)) return std::nullopt;
  return ContentRange{number(0), number(1) - number(0) + 1, number(2)};
}

// "aws-chunked" does not count: Ceph and SeaweedFS store that encoding from boto3's upload request,
// though the bytes are plain.
bool is_compressed(const Response& response) {
  return std::ranges::any_of(split(response.header("content-encoding"), ','), [](const auto& word) {
    return !is_one_of(lowercase(trimmed(word)), {"", "identity", "aws-chunked"});
  });
}

std::string range_header(uint64_t offset, uint64_t size) {
  return fmt::format("Range: bytes={}-{}", offset, offset + size - 1);
}

class RemoteFile final : public Source {
 public:
  RemoteFile(std::string label, std::unique_ptr<Resource> resource, Response first, uint64_t size)
      : Source(std::move(label), size, resource->version_in(first, size)),
        resource_(std::move(resource)),
        head_(std::move(first.body)),
        ledger_(Crc::crc32c, size) {
    // The nominal latency only has to be long enough for ReadAhead to use its whole buffer.
    set_delay(std::chrono::seconds(1));
    verify(0, head_);
    if (const std::shared_ptr<DownloadCache>& cache = current_context().downloads) use(*cache);
    if (resource_->is_immutable() || resource_->pins_version()) return;
    etag_ = first.header("etag");
    date_ = first.header("last-modified");
  }

  // Checks the CRC again, because a mismatch that a prefetch found is lost if nobody uses its
  // bytes.
  void check_unchanged() const override { check_crc(); }

  void check_in_place() const override {
    char byte = 0;
    if (size() > 0 && !resource_->is_immutable()) request(0, {&byte, 1});
  }

  void expect_rereads(uint64_t offset, uint64_t size, DownloadCache& cache) const override {
    if (!keeps_) use(cache);
    if (keeps_ == Keeps::only_rereads) exceptions_.add(offset, size);
  }

  void expect_copy(uint64_t offset, uint64_t size) const override {
    if (keeps_ == Keeps::all_but_copies) exceptions_.add(offset, size);
  }

 private:
  using Keeps = DownloadCache::Keeps;

  void use(DownloadCache& cache) const {
    keeps_ = cache.keeps();
    cached_ = cache.find(label(), version());
  }

  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    uint64_t done = offset < head_.size() ? head_.copy(out.data(), out.size(), offset) : 0;
    for (; done < out.size(); done += kLargestRead) {
      const std::span<char> piece = out.subspan(done, std::min(kLargestRead, out.size() - done));
      if (const std::shared_ptr<CachedFile> cached = cached_.lock()) {
        read_through(*cached, offset + done, piece);
      } else {
        request(offset + done, piece);
      }
      verify(offset + done, {piece.data(), piece.size()});
    }
  }

  // Downloads what `cached` lacks. Two gaps that are close together take one request.
  void read_through(CachedFile& cached, uint64_t offset, std::span<char> out) const {
    std::vector<Span> missing;
    for (const auto& [start, size, is_cached] : cached.read(offset, out)) {
      if (!is_cached) missing.push_back({this, start, size});
    }
    for (const Span& span : join_spans(std::move(missing))) {
      request(span.offset, out.subspan(span.offset - offset, span.size));
      for (const auto& [start, size, is_exception] : exceptions_.split(span.offset, span.size)) {
        const bool is_kept = is_exception == (keeps_ == Keeps::only_rereads);
        if (is_kept) cached.store(start, {&out[start - offset], size});
      }
    }
  }

  // Adds the bytes that no earlier read has covered to the file's CRC32C, and checks the CRC once
  // it is complete.
  void verify(uint64_t offset, std::string_view bytes) const {
    if (!resource_->crc32c()) return;
    for (const auto& gap : ledger_.gaps()) {
      const uint64_t start = std::max(gap.offset, offset);
      const uint64_t end = std::min(gap.offset + gap.size, offset + bytes.size());
      if (start < end) ledger_.add(start, bytes.substr(start - offset, end - start));
    }
    check_crc();
  }

  void check_crc() const {
    if (!resource_->crc32c()) return;
    const std::optional<uint32_t> found = ledger_.total();
    if (!found || found == resource_->crc32c()) return;
    Purpose{"read", label()}.fail(Cause::other,
                                  "the bytes that arrived do not have the CRC32C that the server "
                                  "states. They were damaged on the way, so run the command again");
  }

  // Fills `out` from the server. If the connection breaks, keeps the bytes that arrived and
  // requests only the rest.
  void request(uint64_t offset, std::span<char> out) const {
    const Purpose purpose{"read", label()};
    for (Backoff backoff(purpose); !out.empty();) {
      Request request{.headers = {range_header(offset, out.size())}, .into = out};
      if (!etag_.empty() && !etag_.starts_with("W/")) {
        request.headers.push_back("If-Match: " + etag_);
      } else if (!date_.empty()) {
        request.headers.push_back("If-Unmodified-Since: " + date_);
      }
      Response response = resource_->attempt(std::move(request));
      check_range_response(response, offset, out.size());
      if (response.status / 100 != 2 && !is_transient(response))
        resource_->refuse(purpose, response);
      offset += response.received;
      out = out.subspan(response.received);
      if (out.empty()) break;
      if (response.is_ok()) {
        response.fault = Response::Fault::transient;
        response.reason = "the server sends less than was asked";
      }
      if (!is_transient(response)) purpose.fail(response);
      // A trickle does not count as progress, or a failing server could hold up the work for ever.
      if (response.received >= out.size() / 16 && response.received > 0) backoff.reset();
      backoff.after(response);
    }
  }

  // Throws unless the response has the requested range of the opened version. A server or a proxy
  // may ignore the request's condition or range.
  void check_range_response(const Response& response, uint64_t offset, uint64_t count) const {
    const bool has_data = response.status / 100 == 2;
    const std::optional<ContentRange> range = range_of(response);
    const std::string etag = response.header("etag");
    const std::string date = response.header("last-modified");
    const bool is_other = !etag_.empty() ? !etag.empty() && bare_tag(etag) != bare_tag(etag_)
                                         : !date_.empty() && !date.empty() && date != date_;
    if (response.status == 412 || response.status == 416 || (has_data && is_other) ||
        (range && range->total != size())) {
      fail(ErrorKind::io, "{} changed while it was being read. Is a trainer rewriting it?",
           quote(label()));
    }
    if (!has_data || (range && range->start == offset && range->size <= count)) return;
    // A response that broke off within its headers has delivered nothing, and is retried.
    if (response.received == 0 && is_transient(response)) return;
    Purpose{"read", label()}.fail(Cause::other, "the server sends other bytes than were asked for");
  }

  std::unique_ptr<Resource> resource_;
  std::string head_;
  std::string etag_;
  std::string date_;
  mutable ChecksumLedger ledger_;

  mutable std::optional<Keeps> keeps_;  // Empty if the file has no cache.
  mutable std::weak_ptr<CachedFile> cached_;
  // Under `only_rereads` the ranges to keep, and otherwise the ranges not to keep.
  mutable ByteRanges exceptions_;
};

}  // namespace

bool is_remote_file(const Source& source) {
  return dynamic_cast<const RemoteFile*>(&source) != nullptr;
}

std::string bare_tag(std::string_view etag) {
  std::string tag(etag.starts_with("W/") ? etag.substr(2) : etag);
  std::erase(tag, '"');
  return tag;
}

void refuse_as_compressed(Purpose purpose, const std::string& encoding) {
  purpose.fail(Cause::other,
               fmt::format("it is served with the Content-Encoding {}, so ranges of it cannot be "
                           "read. Download it first, or store it uncompressed",
                           quote(encoding)));
}

Version Resource::version_in(const Response& response, uint64_t size) const {
  const std::string date = response.header("last-modified");
  const std::string etag = bare_tag(response.header("etag"));
  return {.size = size, .modified = nanoseconds_of(date), .tag = etag.empty() ? date : etag};
}

std::string Link::target() {
  const std::scoped_lock lock(mutex_);
  return target_;
}

// Sends `request` to `target`. Returns nullopt if `target` is empty or seems to have expired.
std::optional<Response> Link::attempt_at(const std::string& target, Request request) const {
  if (target.empty()) return std::nullopt;
  request.url = target;
  const bool is_own = origin_of(target) == origin_of(url_);
  Response response = attempt_following(request, is_own ? credentials_ : "");
  // Servers answer an expired signature in all of these ways.
  constexpr auto kExpired = std::to_array({400, 401, 403, 404, 410});
  if (std::ranges::count(kExpired, response.status) > 0) return std::nullopt;
  return response;
}

// Replaces the `refused` target with a fresh one, found by HEAD. Other threads wait, and then use
// the new target. Returns the response of a transient failure, and otherwise an empty response.
Response Link::resolve(const std::string& refused) {
  constexpr int kMostSteps = 5;
  const std::scoped_lock lock(mutex_);
  if (target_ != refused) return {};
  Request request{.method = "HEAD", .url = url_};
  Response response;
  for (int steps = 0; steps < kMostSteps && origin_of(request.url) == origin_of(url_); ++steps) {
    response = attempt_with(request, credentials_);
    if (response.status / 100 != 3 || response.redirect.empty()) break;
    request.url = response.redirect;
  }
  if (is_transient(response)) return response;
  const bool loses_tls =
      url_.starts_with("https:") && !origin_of(request.url).starts_with("https:");
  target_ = response.status >= 400 || loses_tls ? "" : request.url;
  return {};
}

Response Link::attempt(Request request) {
  const std::string known = target();
  if (std::optional<Response> response = attempt_at(known, request)) return std::move(*response);
  if (!is_head_useless_ && (expects_redirection_ || !known.empty())) {
    if (Response failed = resolve(known); is_transient(failed)) return failed;
    if (std::optional<Response> response = attempt_at(target(), request))
      return std::move(*response);
    is_head_useless_ = true;
  }
  request.url = url_;
  Response response = attempt_following(request, credentials_);
  const std::scoped_lock lock(mutex_);
  target_ = response.status / 100 == 2 && request.url != url_ ? request.url : "";
  return response;
}

// Uses GET and not HEAD, since a URL that is signed for GET refuses HEAD.
SourcePtr open_remote(std::string label, std::unique_ptr<Resource> resource) {
  const Purpose purpose{"open", label};
  // Accept a small file whole from a server that does not support ranges.
  Request request{.headers = {range_header(0, kHeadSize)}, .longest_body = uint64_t{1} << 20U};
  Response first = with_retries(purpose, [&] { return resource->attempt(request); });
  if (first.status == 416) {  // An empty file has no first byte.
    request.headers.clear();
    first = with_retries(purpose, [&] { return resource->attempt(request); });
  }
  if (first.status == 200 && first.fault == Response::Fault::too_long) {
    fail(ErrorKind::unsupported,
         "the server of {} sends only whole files, and ckavg reads ranges. Download the file first",
         quote(label));
  }
  if (!first.is_ok()) resource->refuse(purpose, first);
  const std::optional<ContentRange> range = range_of(first);
  if (is_compressed(first)) refuse_as_compressed(purpose, first.header("content-encoding"));
  if (range ? range->start != 0 : first.status != 200) {
    purpose.fail(Cause::other, "the server sends other bytes than were asked for");
  }
  const uint64_t size = range ? range->total : first.body.size();
  return std::make_shared<RemoteFile>(std::move(label), std::move(resource), std::move(first),
                                      size);
}

}  // namespace ckavg::http
