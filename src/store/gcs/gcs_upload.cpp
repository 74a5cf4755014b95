// A resumable upload accepts bytes only in order, and the XML API's multipart upload cannot be
// conditional. So each part is uploaded as a separate object, called a piece, and the server
// composes the pieces 32 at a time. The last compose request carries the condition, and publishes
// the object.
//
// The CRC32C of each piece is compared with the server's, and so is that of each compose.

#include "store/gcs/gcs_upload.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/checksum.h"
#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/parallel.h"
#include "store/http/url.h"
#include "store/object/pieces.h"

namespace ckavg::gcs {
namespace {

constexpr size_t kMostComposed = 32;

struct Piece {
  std::string key;
  uint64_t size = 0;
  uint32_t crc = 0;
};

// Returns the total size and the checksum of consecutive pieces.
Piece joined(std::span<const Piece> pieces) {
  Piece whole;
  for (const Piece& piece : pieces) {
    whole.crc = concatenate(Crc::crc32c, whole.crc, piece.crc, piece.size);
    whole.size += piece.size;
  }
  return whole;
}

// Returns a POST request that points into `body`, which must outlive it. The timeout is long, since
// the server may be silent while it copies.
http::Request posting(const std::string& body) {
  return {.method = "POST",
          .headers = {"Content-Type: application/json"},
          .body = body,
          .patience_seconds = 300};
}

class GcsUpload final : public objects::Upload {
 public:
  GcsUpload(Client& client, objects::NewObject object, objects::Outbox& outbox)
      : Upload(std::move(object), outbox), client_(client), pieces_(part_count()) {}

  // Leaves the copying to `publish`. Within one location and storage class, a copy is immediate.
  void copy_from(objects::CopySource original) override { original_ = std::move(original); }

  // Google copies only whole objects. The copy is made at once, as this upload's only piece, so
  // that the source may be gone by the time of publishing.
  ByteRanges take_over(std::span<const objects::ServerRun> runs) override {
    const objects::ServerRun& from = runs.front();
    const uint64_t size = object().size;
    if (from.run.size != size || from.object.version.size != size) return {};
    const bool is_copied = succeeds([&] {
      const std::string key = new_key();
      const http::Response response = rewrite(from.object, key, {}, {});
      const Metadata made = Metadata::of(field_of(parse_object(response.body), "resource"));
      const std::optional<uint32_t> crc = made.crc();
      if (!response.is_ok() || !crc || made.version.size != size) return false;
      pieces_ = {{key, size, *crc}};
      return true;
    });
    ByteRanges taken;
    if (!is_copied) return taken;
    for (size_t number = 0; number < part_count(); ++number) leave_to_server(number);
    taken.add(0, size);
    return taken;
  }

  std::optional<Version> publish(const std::optional<Version>& seen,
                                 const objects::Guard& guard) override {
    const std::string& key = object().key;
    http::Response response;
    if (original_) {
      response = rewrite(*original_, key, condition_of(seen), guard);
    } else if (is_held()) {
      response = client_.insert(key, held_bytes(), object().mark, seen, guard);
    } else {
      while (pieces_.size() > kMostComposed) compose_a_round();
      response = compose(key, pieces_, condition_of(seen), guard);
    }
    const Json answer = parse_object(response.body);
    Metadata made = Metadata::of(original_ ? field_of(answer, "resource") : answer);
    if (!response.is_ok() || made.version.tag.empty()) {
      // An attempt whose response was lost may have published the object, so that the retry failed.
      made = client_.describe(key).value_or(Metadata());
      if (made.mark != object().mark && response.status == 412) return std::nullopt;
      if (made.mark != object().mark) refuse(response);
    }
    if (!original_) {
      check_stored_crc(made, is_held() ? checksum(Crc::crc32c, held_bytes()) : joined(pieces_).crc);
    }
    const ContextScope tidying(Context::for_tidying_up());
    abort();
    return made.version;
  }

  bool abort() override try {
    const Context& context = current_context();
    parallel_for(keys_.size(), thread_count(16), [&](uint64_t i, unsigned /*thread*/) {
      const ContextScope same(context);
      client_.erase(keys_[i], {}, {});
    });
    keys_.clear();
    return true;
  } catch (const std::exception&) {
    return false;
  }

 private:
  [[noreturn]] void refuse(const http::Response& response) {
    if (response.status == 404 && !keys_.empty() && client_.has_had_success()) {
      fail(ErrorKind::io,
           "cannot write {}: a piece of it was deleted from {}. Run the command again",
           quote(client_.url_of(object().key)), quote(client_.url_of(object().pieces_prefix)));
    }
    client_.refuse("write", object().key, response);
  }

  // Deletes the published object and throws, unless its checksum is `crc`. Google checks the
  // checksum before publishing, but another server may not.
  void check_stored_crc(const Metadata& made, uint32_t crc) {
    if (made.crc32c == objects::in_base64(crc)) return;
    client_.erase(object().key, condition_of(made.version), {});
    fail(ErrorKind::io, "the server stored {} with a wrong CRC32C, so ckavg has deleted it again",
         quote(client_.url_of(object().key)));
  }

  // Returns the key for a new piece. The key is noted for cleanup before it is written, because a
  // request that fails may still take effect.
  std::string new_key() {
    const std::scoped_lock lock(mutex_);
    return keys_.emplace_back(objects::new_piece_key(object().pieces_prefix));
  }

  // Assigns `piece` a key, and calls `make` to create the object there. Retries if the CRC32C is
  // wrong.
  Piece store(Piece piece, const std::function<http::Response(const std::string& key)>& make) {
    piece.key = new_key();
    const http::Response last = http::with_retries({"write", client_.url_of(object().key)}, [&] {
      http::Response response = make(piece.key);
      const Metadata made = Metadata::of(parse_object(response.body));
      if (response.is_ok() && made.crc32c != objects::in_base64(piece.crc)) {
        response.fault = http::Response::Fault::transient;
        response.reason = "the server stores a piece with a wrong CRC32C";
      }
      return response;
    });
    if (!last.is_ok()) refuse(last);
    return piece;
  }

  void send_part(size_t number, std::string_view bytes) override {
    const Piece piece{.size = bytes.size(), .crc = checksum(Crc::crc32c, bytes)};
    pieces_[number] = store(piece, [&](const std::string& key) {
      return client_.attempt({.path = "/upload" + client_.path_of(),
                              .query = {{"uploadType", "media"}, {"name", key}},
                              .request = {.method = "POST", .body = bytes}});
    });
  }

  http::Response compose(const std::string& key, std::span<const Piece> sources, Query condition,
                         const objects::Guard& guard) {
    Json request;
    request["destination"] = new_resource(object().mark, objects::in_base64(joined(sources).crc));
    // A piece is named without its generation, which a delayed repeat of its upload would change.
    for (const Piece& source : sources) request["sourceObjects"].push_back({{"name", source.key}});
    const std::string body = request.dump();
    return client_.send("write", object().key,
                        {.path = client_.path_of(key) + "/compose",
                         .query = std::move(condition),
                         .request = posting(body),
                         .guard = guard});
  }

  void compose_a_round() {
    std::vector<Piece> larger(objects::divide_up(pieces_.size(), kMostComposed));
    parallel_for(larger.size(), thread_count(16), [&](uint64_t i, unsigned /*thread*/) {
      const std::span<const Piece> rest = std::span(pieces_).subspan(i * kMostComposed);
      const std::span<const Piece> group = rest.first(std::min(rest.size(), kMostComposed));
      larger[i] =
          store(joined(group), [&](const std::string& key) { return compose(key, group, {}, {}); });
    });
    pieces_ = std::move(larger);
  }

  // Has the server copy an object. Between locations or storage classes, each request copies only
  // some of the bytes.
  http::Response rewrite(const objects::CopySource& from, const std::string& key, Query condition,
                         const objects::Guard& guard) {
    const std::string body = new_resource(object().mark, "").dump();
    Call call{.path = fmt::format("/storage/v1/b/{}/o/{}/rewriteTo/b/{}/o/{}", from.bucket->name(),
                                  http::percent_encode(from.key), client_.name(),
                                  http::percent_encode(key)),
              .query = std::move(condition),
              .request = posting(body),
              .guard = guard};
    call.query["ifSourceGenerationMatch"] = from.version.tag;
    constexpr int kMostIdleRequests = 10;
    int64_t copied = 0;
    for (int idle = 0; idle < kMostIdleRequests;) {
      http::Response response = client_.send("write", object().key, call);
      const Json answer = parse_object(response.body);
      if (!response.is_ok() || text_of(answer, "rewriteToken").empty()) return response;
      call.query["rewriteToken"] = text_of(answer, "rewriteToken");
      const int64_t now = parse_integer(text_of(answer, "totalBytesRewritten")).value_or(0);
      if (now <= copied || std::cmp_greater(now, object().size)) ++idle;
      copied = std::max(copied, now);
    }
    fail(ErrorKind::io, "the server makes no progress in copying to {}",
         quote(client_.url_of(object().key)));
  }

  Client& client_;
  std::optional<objects::CopySource> original_;
  std::vector<Piece> pieces_;  // In order, these make up the object.
  std::mutex mutex_;
  std::vector<std::string> keys_;  // The key of every piece that may be on the server.
};

}  // namespace

std::unique_ptr<objects::Upload> start_upload(Client& client, objects::NewObject object,
                                              objects::Outbox& outbox) {
  return std::make_unique<GcsUpload>(client, std::move(object), outbox);
}

}  // namespace ckavg::gcs
