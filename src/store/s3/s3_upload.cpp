#include "store/s3/s3_upload.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "base/checksum.h"
#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"

namespace ckavg::s3 {
namespace {

using objects::divide_up;
using objects::in_base64;

constexpr uint64_t kSmallestPart = uint64_t{5} << 20U;  // The last part may be smaller.
constexpr uint64_t kCopiedPartSize = uint64_t{256} << 20U;

// The timeout, in seconds, for copying a part or joining all parts. A server may be silent
// meanwhile.
constexpr long kServerSideTimeoutSeconds = 300;

constexpr const char* kFullObjectHeader = "x-amz-checksum-type: FULL_OBJECT";

std::string checksum_header(uint32_t checksum) {
  return "x-amz-checksum-crc32: " + in_base64(checksum);
}

// Returns how many parts an object was uploaded in, by its ETag, or 0 if it was sent in one
// request.
uint64_t parts_in(const Version& version) {
  const size_t dash = version.tag.rfind('-');
  if (dash == std::string::npos) return 0;
  return static_cast<uint64_t>(parse_integer(version.tag.substr(dash + 1)).value_or(0));
}

std::vector<std::string> copy_headers(const objects::CopySource& original) {
  const std::string path = fmt::format("/{}/{}", original.bucket->name(), original.key);
  return {"x-amz-copy-source: " + http::percent_encode(path, "/"),
          fmt::format("x-amz-copy-source-if-match: \"{}\"", original.version.tag)};
}

// Servers disagree on how to decode the header that names a copy's source. SeaweedFS takes "+" for
// a space. Ceph decodes the header twice, and can crash on a "%". After that second decoding, a
// "?" would start the header's "versionId".
bool can_be_named_in_copy(const objects::CopySource& original) {
  return original.key.find_first_of("+%?") == std::string::npos;
}

// Returns whether the server has definitely declined a request, so that a retry would not help.
bool is_declined(const http::Response& response) {
  return response.fault == http::Response::Fault::none && response.status / 100 == 4;
}

// Returns the ETag of a copied part, or "" if nothing was copied. rclone mistakes the request for
// the upload of an empty part, and so reports success with no ETag in the body.
std::string etag_of_copy(const http::Response& response) {
  return http::bare_tag(http::transport().parse_xml(response.body).text_of("ETag"));
}

class S3Upload final : public objects::Upload {
 public:
  S3Upload(Client& client, objects::NewObject object, objects::Outbox& outbox)
      : Upload(std::move(object), outbox), client_(client) {}

  // If the server cannot copy, `publish` downloads the bytes and uploads them again.
  void copy_from(objects::CopySource original) override {
    original_ = std::move(original);
    if (!can_be_named_in_copy(*original_)) {
      copying_ = Copying::relayed;
      return;
    }
    if (!divide_unlike_old(std::max(kCopiedPartSize, divide_up(object().size, kFewParts))))
      copying_ = Copying::whole;
    for (size_t number = 0; number < part_count(); ++number) {
      outbox().post(0, [this, number] { copy_part_of_original(number); });
    }
  }

  // The parts keep their equal size, which R2 requires. So the server copies the parts that lie
  // wholly within a run, and the two ends of the run are uploaded.
  ByteRanges take_over(std::span<const objects::ServerRun> runs) override {
    ByteRanges taken;
    for (const objects::ServerRun& each : runs) {
      const uint64_t run_end = each.run.offset + each.run.size;
      const size_t first = divide_up(each.run.offset, part_size());
      const size_t end = run_end == object().size ? part_count() : run_end / part_size();
      if (first >= end || !can_be_named_in_copy(each.object)) continue;
      const bool is_first_run = !has_copied_parts_;
      if (is_first_run && !try_first_copy(first, each)) return taken;
      const auto copies = std::make_shared<RunCopies>(each, end - first);
      for (size_t number = first; number < end; ++number) {
        leave_to_server(number);
        taken.add(start_of_part(number), size_of_part(number));
        outbox().post(0, [this, copies, number, is_done = is_first_run && number == first] {
          if (!is_done) copy_or_relay(number, copies->of);
          // A server may ignore the copy's condition, so look at the source after the last copy.
          if (--copies->parts_left == 0) copies->of.run.source->check_in_place();
        });
      }
    }
    return taken;
  }

  std::optional<Version> publish(const std::optional<Version>& seen, const Guard& guard) override {
    const auto send = [&] {
      std::string body;
      Call call = is_held() || copying_ == Copying::whole ? single_request() : completion(body);
      call.request.headers.push_back(condition_of(seen));
      call.guard = guard;
      return client_.send("write", call);
    };
    if (copying_ != Copying::by_parts && abort()) id_.clear();
    if (copying_ == Copying::relayed) relay_original();
    http::Response response = send();
    // AWS refuses to copy over 5 GiB in a single request, and a policy may forbid any copy.
    if (copying_ == Copying::whole &&
        (is_not_implemented(response) || (is_declined(response) && !is_conflict(response)))) {
      relay_original();
      response = send();
    }
    std::string etag = response.header("etag");
    if (!is_held()) etag = http::transport().parse_xml(response.body).text_of("ETag");
    if (!response.is_ok() || etag.empty()) {
      // An attempt whose response was lost may have published the object, so that the retry failed.
      const http::Response there =
          client_.send("write", {.key = object().key, .request = {.method = "HEAD"}});
      if (there.header(kMarkHeader) != object().mark) {
        is_overtaken_ = error_code(response) == "ConditionalRequestConflict";
        if (is_overtaken_ || is_conflict(response)) return std::nullopt;
        client_.refuse("write", object().key, response);
      }
      if (there.header("content-length") != std::to_string(object().size)) {
        fail(ErrorKind::io, "the server reports success, but has not stored all of {}",
             quote(client_.url_of(object().key)));
      }
      etag = there.header("etag");
    }
    id_.clear();
    etag = http::bare_tag(etag);
    return Version{.size = object().size, .tag = etag, .hash = etag};
  }

  [[nodiscard]] bool is_overtaken() const override { return is_overtaken_; }

  bool abort() override try {
    if (id_.empty()) return true;
    client_.send(
        "write",
        {.key = object().key, .query = {{"uploadId", id_}}, .request = {.method = "DELETE"}});
    return true;
  } catch (const std::exception&) {
    return false;
  }

 private:
  // How the original becomes this object. A relayed original is downloaded and uploaded again.
  enum class Copying : uint8_t { by_parts, whole, relayed };

  struct SentPart {
    std::string etag;
    uint32_t checksum = 0;
  };

  struct RunCopies {
    RunCopies(objects::ServerRun run, size_t parts) : of(std::move(run)), parts_left(parts) {}

    objects::ServerRun of;
    std::atomic<size_t> parts_left;
  };

  // Divides the object into parts of about `part_size`, whose number differs from that of `unlike`.
  // Even equal bytes then get another ETag. Returns false if the object is too small for that, and
  // so must be sent in one request.
  bool divide_unlike_old(uint64_t part_size) {
    divide_into(part_size);
    const uint64_t count = part_count();
    if (!object().unlike || parts_in(*object().unlike) != count) return true;
    divide_into(std::max(kSmallestPart, divide_up(object().size, count + 1)));
    if (part_count() == count && count > 1) divide_into(divide_up(object().size, count - 1));
    return part_count() != count;
  }

  [[nodiscard]] std::string mark_header() const {
    return fmt::format("{}: {}", kMarkHeader, object().mark);
  }

  http::Response initiate() {
    Call call{.key = object().key,
              .query = {{"uploads", ""}},
              .request = {.method = "POST", .headers = {mark_header()}}};
    std::vector<std::string>& headers = call.request.headers;
    if (sends_checksums()) headers.emplace_back("x-amz-checksum-algorithm: CRC32");
    if (checksums_ == Checksums::full_object) headers.emplace_back(kFullObjectHeader);
    // Do not interrupt an attempt, which could then start an upload whose ID nobody learns.
    return http::with_retries({"write", client_.url_of(call.key)}, [&] {
      check_stop();
      const ContextScope whole({});
      return client_.attempt(call);
    });
  }

  // Returns the upload's ID. First starts the multipart upload if need be, with the best checksums
  // that the server accepts.
  const std::string& id() {
    const std::scoped_lock lock(id_mutex_);
    if (!id_.empty()) return id_;
    // MinIO gives a copied part no checksum, and then cannot complete an upload that calls for one.
    checksums_ = original_ || has_copied_parts_ ? Checksums::none : client_.checksums();
    http::Response response = initiate();
    while (sends_checksums() &&
           (is_not_implemented(response) ||
            is_one_of(error_code(response), {"InvalidArgument", "InvalidRequest"}))) {
      checksums_ = checksums_ == Checksums::full_object ? Checksums::composite : Checksums::none;
      response = initiate();
      if (response.is_ok()) client_.downgrade_checksums(checksums_);
    }
    if (response.is_ok()) id_ = http::transport().parse_xml(response.body).text_of("UploadId");
    if (id_.empty()) client_.refuse("write", object().key, response);
    return id_;
  }

  [[nodiscard]] bool sends_checksums() const { return checksums_ != Checksums::none; }

  [[nodiscard]] Call call_for_part(size_t number) {
    return {.key = object().key,
            .query = {{"partNumber", std::to_string(number + 1)}, {"uploadId", id()}},
            .request = {.method = "PUT"}};
  }

  void note_sent(size_t number, const http::Response& response, SentPart part) {
    if (!response.is_ok() || part.etag.empty()) client_.refuse("write", object().key, response);
    const std::scoped_lock lock(sent_mutex_);
    sent_[number] = std::move(part);
  }

  void send_part(size_t number, std::string_view bytes) override {
    Call call = call_for_part(number);
    call.request.body = bytes;
    const uint32_t crc = checksum(Crc::crc32, bytes);
    // The server checks a part's checksum even if the upload was started without checksums.
    if (sends_checksums() || (has_copied_parts_ && client_.checksums() != Checksums::none)) {
      call.request.headers.push_back(checksum_header(crc));
    }
    const http::Response response = client_.send("write", call);
    note_sent(number, response, {http::bare_tag(response.header("etag")), crc});
  }

  // Asks the server to fill a part with the bytes of `source` from offset `from`.
  http::Response request_copy(size_t number, const objects::CopySource& source, uint64_t from) {
    Call call = call_for_part(number);
    call.request.patience_seconds = kServerSideTimeoutSeconds;
    call.request.headers = copy_headers(source);
    // AWS refuses a range of an object of up to 5 MB, even if the range is the whole object.
    if (size_of_part(number) < source.version.size) {
      call.request.headers.push_back(fmt::format("x-amz-copy-source-range: bytes={}-{}", from,
                                                 from + size_of_part(number) - 1));
    }
    return client_.send("write", call);
  }

  void copy_part_of_original(size_t number) {
    if (copying_ != Copying::by_parts) return;
    const http::Response response = request_copy(number, original_.value(), start_of_part(number));
    const std::string etag = etag_of_copy(response);
    if (is_not_implemented(response) || (response.is_ok() && etag.empty())) {
      copying_ = Copying::whole;
    } else if (is_declined(response)) {
      copying_ = Copying::relayed;
    } else {
      note_sent(number, response, {etag});
    }
  }

  [[nodiscard]] uint64_t offset_in_source(size_t number, const CopiedRun& run) const {
    return run.from + (start_of_part(number) - run.offset);
  }

  bool try_copy(size_t number, const objects::ServerRun& from) {
    return succeeds([&] {
      const http::Response response =
          request_copy(number, from.object, offset_in_source(number, from.run));
      note_sent(number, response, {etag_of_copy(response)});
      return true;
    });
  }

  // Finds out whether the server copies parts. If not, the upload starts afresh, with checksums.
  bool try_first_copy(size_t number, const objects::ServerRun& from) {
    has_copied_parts_ = true;
    if (try_copy(number, from)) return true;
    has_copied_parts_ = false;
    abort();
    id_.clear();
    return false;
  }

  // Parts are relayed one at a time, since the outbox has reserved no memory for them.
  void copy_or_relay(size_t number, const objects::ServerRun& from) {
    if (try_copy(number, from)) return;
    const std::scoped_lock lock(relay_mutex_);
    send_part(number,
              from.run.source->read(offset_in_source(number, from.run), size_of_part(number)));
  }

  // Turns a copy into an ordinary upload.
  void relay_original() {
    const objects::CopySource from = std::exchange(original_, std::nullopt).value();
    const SourcePtr source = from.bucket->open(from.key, from.bucket->url_of(from.key));
    if (source->version().tag != from.version.tag) {
      fail(ErrorKind::io, "{} changed while it was being copied", quote(source->label()));
    }
    copying_ = Copying::by_parts;
    id_.clear();
    if (!divide_unlike_old(part_size_for(object().size))) hold();
    for (size_t number = 0; number < part_count(); ++number) {
      write(start_of_part(number), source->read(start_of_part(number), size_of_part(number)));
    }
    outbox().drain();
  }

  // Returns the CompleteMultipartUpload call. Writes its XML into `body`, which must outlive the
  // call.
  [[nodiscard]] Call completion(std::string& body) {
    Call call{.key = object().key,
              .query = {{"uploadId", id()}},
              .request = {.method = "POST", .patience_seconds = kServerSideTimeoutSeconds}};
    uint32_t whole = 0;
    body = "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">";
    for (size_t number = 0; number < part_count(); ++number) {
      const SentPart& part = sent_.at(number);
      body += fmt::format("<Part><PartNumber>{}</PartNumber><ETag>\"{}\"</ETag>", number + 1,
                          part.etag);
      if (sends_checksums()) {
        body += fmt::format("<ChecksumCRC32>{}</ChecksumCRC32>", in_base64(part.checksum));
      }
      body += "</Part>";
      whole = concatenate(Crc::crc32, whole, part.checksum, size_of_part(number));
    }
    body += "</CompleteMultipartUpload>";
    call.request.body = body;
    if (checksums_ == Checksums::full_object) {
      call.request.headers = {checksum_header(whole), kFullObjectHeader};
    }
    return call;
  }

  // Returns a PUT that sends the bytes held in memory, or has the server copy the whole original.
  [[nodiscard]] Call single_request() const {
    Call call{.key = object().key, .request = {.method = "PUT", .body = held_bytes()}};
    std::vector<std::string>& headers = call.request.headers;
    if (original_) {
      headers = copy_headers(*original_);
      headers.emplace_back("x-amz-metadata-directive: REPLACE");
      call.request.patience_seconds = kServerSideTimeoutSeconds;
    }
    headers.push_back(mark_header());
    if (!original_ && client_.checksums() != Checksums::none) {
      headers.push_back(checksum_header(checksum(Crc::crc32, held_bytes())));
    }
    return call;
  }

  Client& client_;
  std::optional<objects::CopySource> original_;
  std::atomic<Copying> copying_ = Copying::by_parts;
  bool is_overtaken_ = false;
  std::atomic<bool> has_copied_parts_ = false;  // Some parts are copied, and others are sent.
  std::mutex relay_mutex_;

  std::mutex sent_mutex_;
  std::map<size_t, SentPart> sent_;

  std::mutex id_mutex_;
  std::string id_;  // Empty before the upload is started, and after it is published.
  // The mode that the upload was started with.
  std::atomic<Checksums> checksums_ = Checksums::none;
};

}  // namespace

std::unique_ptr<objects::Upload> start_upload(Client& client, objects::NewObject object,
                                              objects::Outbox& outbox) {
  // To avoid the ETag of an object that was sent by PUT, force a multipart upload. Even with one
  // part, equal bytes then get a different ETag.
  if (object.unlike && parts_in(*object.unlike) == 0) object.most_held = 0;
  return std::make_unique<S3Upload>(client, std::move(object), outbox);
}

}  // namespace ckavg::s3
