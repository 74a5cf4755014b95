#include "store/object/upload.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "base/checksum.h"
#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"
#include "store/object/lease.h"

namespace ckavg::s3 {
namespace {

constexpr uint64_t kMostParts = 10'000;
constexpr uint64_t kSmallestPart = uint64_t{5} << 20U;  // But for the last.
constexpr uint64_t kCopiedPartSize = uint64_t{256} << 20U;

// A server may say nothing while it copies a part, or joins them all.
constexpr long kPatienceWithServersWork = 300;

// These are shared by all outboxes, and guard each one's own members too.
std::mutex outbox_mutex;
std::condition_variable outbox_changed;
uint64_t bytes_in_outboxes = 0;

uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

uint64_t part_size_for(uint64_t size) {
  return std::max(Upload::kPartSize, divide_up(size, kMostParts));
}

// AWS's own tools have this setting, for servers that reject checksums.
bool wants_checksums() {
  return lowercase(environment({"AWS_REQUEST_CHECKSUM_CALCULATION"})) != "when_required";
}

// S3 wants the four bytes in Base64, the highest first.
std::string in_base64(uint32_t checksum) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  const uint64_t padded = uint64_t{checksum} << 4U;
  for (unsigned digit = 6; digit-- > 0;) text += kDigits[(padded >> (6 * digit)) % 64];
  return text + "==";
}

std::string checksum_header(uint32_t checksum) {
  return "x-amz-checksum-crc32: " + in_base64(checksum);
}

class UploadSink final : public Sink {
 public:
  explicit UploadSink(Upload& upload) : upload_(upload) {}
  void write(uint64_t offset, std::string_view bytes) override { upload_.write(offset, bytes); }
  void finish() override { upload_.finish(); }

 private:
  Upload& upload_;
};

}  // namespace

void Outbox::wait_until(const std::function<bool()>& is_ready, std::unique_lock<std::mutex>& lock) {
  const auto has_ended = [&] { return failure_ || is_ready(); };
  while (!outbox_changed.wait_for(lock, std::chrono::milliseconds(100), has_ended)) {
    lock.unlock();
    check_stop();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Outbox::post(uint64_t bytes, std::function<void()> send) {
  const uint64_t room = current_context().buffer / 2;
  std::unique_lock lock(outbox_mutex);
  wait_until([&] { return bytes_in_outboxes == 0 || bytes_in_outboxes + bytes <= room; }, lock);
  bytes_in_outboxes += bytes;
  ++unsent_;
  lock.unlock();
  // The room is given back when the task is destroyed, whether it has run or was dropped.
  const std::shared_ptr<void> ticket(nullptr, [this, bytes](void* /*none*/) {
    const std::scoped_lock returning(outbox_mutex);
    bytes_in_outboxes -= bytes;
    --unsent_;
    outbox_changed.notify_all();
  });
  workers_.add([this, ticket, send = std::move(send)] {
    try {
      send();
    } catch (...) {
      const std::scoped_lock failing(outbox_mutex);
      if (!failure_) failure_ = std::current_exception();
    }
  });
}

void Outbox::drain() {
  std::unique_lock lock(outbox_mutex);
  wait_until([&] { return unsent_ == 0; }, lock);
}

Upload::Upload(Bucket& bucket, std::string key, uint64_t size, uint64_t most_held, std::string mark,
               Outbox& outbox)
    : bucket_(bucket),
      key_(std::move(key)),
      size_(size),
      is_held_(size <= most_held && most_held > 0),
      sends_checksums_(wants_checksums()),
      part_size_(part_size_for(size)),
      outbox_(outbox),
      mark_(std::move(mark)),
      parts_(std::max<uint64_t>(divide_up(size, part_size_), 1)) {}

uint64_t Upload::size_of_part(size_t number) const {
  return std::min(part_size_, size_ - (number * part_size_));
}

void Upload::write(uint64_t offset, std::string_view bytes) {
  if (offset + bytes.size() > size_) throw std::logic_error("a write passes the output");
  while (!bytes.empty()) {
    const size_t number = offset / part_size_;
    const uint64_t start = offset % part_size_;
    const size_t count = std::min<uint64_t>(bytes.size(), part_size_ - start);
    Part& part = parts_[number];
    std::unique_lock lock(mutex_);
    if (part.is_posted) throw std::logic_error("a byte of the output is written twice");
    part.bytes.resize(size_of_part(number));
    lock.unlock();
    bytes.copy(&part.bytes[start], count);
    lock.lock();
    part.filled += count;
    const bool is_full = part.filled == size_of_part(number);
    lock.unlock();
    if (is_full && !is_held_) post(number);
    offset += count;
    bytes.remove_prefix(count);
  }
}

void Upload::finish() {
  for (size_t number = 0; number < parts_.size(); ++number) {
    if (parts_[number].is_posted) continue;
    parts_[number].bytes.resize(size_of_part(number));
    if (!is_held_) post(number);
  }
}

std::unique_ptr<Sink> Upload::sink() { return std::make_unique<UploadSink>(*this); }

const std::string& Upload::id() {
  const std::scoped_lock lock(id_mutex_);
  if (!id_.empty()) return id_;
  Call call{.key = key_,
            .query = {{"uploads", ""}},
            .request = {.method = "POST", .headers = {fmt::format("{}: {}", kMarkHeader, mark_)}}};
  if (sends_checksums_) {
    call.request.headers.emplace_back("x-amz-checksum-algorithm: CRC32");
    call.request.headers.emplace_back("x-amz-checksum-type: FULL_OBJECT");
  }
  // An attempt that was cut short could start an upload whose id nobody learns.
  const http::Response response = http::persist({"write", bucket_.url_of(key_)}, [&] {
    check_stop();
    const ContextScope whole({});
    return bucket_.attempt(call);
  });
  if (response.is_ok()) id_ = http::transport().parse_xml(response.body).text_of("UploadId");
  if (id_.empty()) bucket_.refuse("write", key_, response);
  return id_;
}

Call Upload::call_for_part(size_t number) {
  return {.key = key_,
          .query = {{"partNumber", std::to_string(number + 1)}, {"uploadId", id()}},
          .request = {.method = "PUT"}};
}

void Upload::post(size_t number) {
  Part& part = parts_[number];
  std::unique_lock lock(mutex_);
  part.is_posted = true;
  const auto bytes = std::make_shared<const std::string>(std::move(part.bytes));
  lock.unlock();
  outbox_.post(bytes->size(), [this, number, &part, bytes] {
    Call call = call_for_part(number);
    call.request.body = *bytes;
    part.checksum = checksum(Crc::crc32, *bytes);
    if (sends_checksums_) call.request.headers.push_back(checksum_header(part.checksum));
    const http::Response response = bucket_.send("write", call);
    part.etag = http::bare_tag(response.header("etag"));
    if (!response.is_ok() || part.etag.empty()) bucket_.refuse("write", key_, response);
  });
}

std::vector<std::string> Upload::Original::headers() const {
  return {
      "x-amz-copy-source: " + http::percent_encode(fmt::format("/{}/{}", bucket->name(), key), "/"),
      fmt::format("x-amz-copy-source-if-match: \"{}\"", version.tag)};
}

void Upload::copy_from(Bucket& bucket, const std::string& key, const Version& version,
                       uint64_t unlike_parts) {
  original_ = {.bucket = &bucket, .key = key, .version = version};
  sends_checksums_ = false;  // These bytes never leave the server.
  part_size_ = std::max(kCopiedPartSize, part_size_);
  if (divide_up(size_, part_size_) == unlike_parts) {
    part_size_ = std::max(kSmallestPart, divide_up(size_, unlike_parts + 1));
    copies_whole_ = size_ <= kSmallestPart;
  }
  parts_.resize(divide_up(size_, part_size_));
  for (size_t number = 0; number < parts_.size(); ++number) {
    outbox_.post(0, [this, number, headers = original_->headers()] {
      if (copies_whole_) return;
      const uint64_t start = number * part_size_;
      Call call = call_for_part(number);
      call.request.patience_seconds = kPatienceWithServersWork;
      call.request.headers = headers;
      call.request.headers.push_back(fmt::format("x-amz-copy-source-range: bytes={}-{}", start,
                                                 start + size_of_part(number) - 1));
      const http::Response response = bucket_.send("write", call);
      if (is_not_implemented(response)) {
        copies_whole_ = true;
        return;
      }
      std::string& etag = parts_[number].etag;
      etag = http::bare_tag(http::transport().parse_xml(response.body).text_of("ETag"));
      if (!response.is_ok() || etag.empty()) bucket_.refuse("write", key_, response);
    });
  }
}

// Turns a copy into an ordinary upload.
void Upload::relay_original() {
  const Original from = std::exchange(original_, std::nullopt).value();
  const SourcePtr source = from.bucket->open(from.key, from.bucket->url_of(from.key));
  if (source->version().tag != from.version.tag) {
    fail(ErrorKind::io, "{} changed while it was being copied", quote(source->label()));
  }
  copies_whole_ = false;
  sends_checksums_ = wants_checksums();
  part_size_ = part_size_for(size_);
  parts_.assign(divide_up(size_, part_size_), {});
  for (size_t number = 0; number < parts_.size(); ++number) {
    write(number * part_size_, source->read(number * part_size_, size_of_part(number)));
  }
  outbox_.drain();
}

// The call refers to `body`.
Call Upload::completion(std::string& body) {
  Call call{.key = key_,
            .query = {{"uploadId", id()}},
            .request = {.method = "POST", .patience_seconds = kPatienceWithServersWork}};
  uint32_t whole = 0;
  body = "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">";
  for (size_t number = 0; number < parts_.size(); ++number) {
    const Part& part = parts_[number];
    body +=
        fmt::format("<Part><PartNumber>{}</PartNumber><ETag>\"{}\"</ETag>", number + 1, part.etag);
    if (sends_checksums_) {
      body += fmt::format("<ChecksumCRC32>{}</ChecksumCRC32>", in_base64(part.checksum));
    }
    body += "</Part>";
    whole = concatenate(Crc::crc32, whole, part.checksum, size_of_part(number));
  }
  body += "</CompleteMultipartUpload>";
  call.request.body = body;
  if (sends_checksums_) {
    call.request.headers = {checksum_header(whole), "x-amz-checksum-type: FULL_OBJECT"};
  }
  return call;
}

// The request that makes the object appear, without its condition. The call refers to `body`.
Call Upload::publication(std::string& body) {
  if (!is_held_ && !copies_whole_) return completion(body);
  Call call{.key = key_, .request = {.method = "PUT", .body = parts_.front().bytes}};
  std::vector<std::string>& headers = call.request.headers;
  if (original_) {
    headers = original_->headers();
    headers.emplace_back("x-amz-metadata-directive: REPLACE");
    call.request.patience_seconds = kPatienceWithServersWork;
  }
  headers.push_back(fmt::format("{}: {}", kMarkHeader, mark_));
  if (sends_checksums_) headers.push_back(checksum_header(checksum(Crc::crc32, call.request.body)));
  return call;
}

std::optional<Version> Upload::publish(const std::optional<Version>& seen, const Guard& guard) {
  const auto send = [&] {
    std::string body;
    Call call = publication(body);
    call.request.headers.push_back(condition_of(seen));
    call.guard = guard;
    return bucket_.send("write", call);
  };
  if (copies_whole_ && abort()) id_.clear();
  http::Response response = send();
  // The two codes are for an object that is too large to be copied by one request.
  if (copies_whole_ && (is_not_implemented(response) ||
                        is_one_of(error_code(response), {"EntityTooLarge", "InvalidRequest"}))) {
    id_.clear();
    relay_original();
    response = send();
  }
  std::string etag = response.header("etag");
  if (!is_held_) etag = http::transport().parse_xml(response.body).text_of("ETag");
  if (!response.is_ok() || etag.empty()) {
    // An attempt whose answer was lost may have published it, and the next one then failed.
    const http::Response there =
        bucket_.send("write", {.key = key_, .request = {.method = "HEAD"}});
    if (there.header(kMarkHeader) != mark_) {
      is_overtaken_ = error_code(response) == "ConditionalRequestConflict";
      if (is_overtaken_ || is_conflict(response)) return std::nullopt;
      bucket_.refuse("write", key_, response);
    }
    etag = there.header("etag");
  }
  id_.clear();
  return Version{.size = size_, .tag = http::bare_tag(etag), .is_hash = true};
}

bool Upload::abort() try {
  if (id_.empty()) return true;
  bucket_.send("write",
               {.key = key_, .query = {{"uploadId", id_}}, .request = {.method = "DELETE"}});
  return true;
} catch (const std::exception&) {
  return false;
}

uint64_t parts_in(const Version& version) {
  const size_t dash = version.tag.rfind('-');
  if (dash == std::string::npos) return 0;
  return static_cast<uint64_t>(parse_integer(version.tag.substr(dash + 1)).value_or(0));
}

Uploads::~Uploads() {
  outbox_.stop();
  const ContextScope tidying(Context::for_tidying_up());
  for (Upload& upload : uploads_) {
    if (!upload.abort()) break;
  }
}

Upload& Uploads::add(std::string key, uint64_t size, uint64_t most_held) {
  const std::scoped_lock lock(mutex_);
  return uploads_.emplace_back(bucket_, std::move(key), size, most_held, mark_stem_ + unique_word(),
                               outbox_);
}

}  // namespace ckavg::s3
