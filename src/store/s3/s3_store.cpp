#include "store/s3/s3_store.h"

#include <algorithm>

#include "base/text.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"
#include "store/object/object_store.h"
#include "store/s3/client.h"
#include "store/s3/s3_upload.h"

namespace ckavg::s3 {
namespace {

// An ETag is a hash of the bytes, or of the parts' hashes, or is random. So equal ETags mean equal
// bytes, even under different keys.
Version version_with(uint64_t size, const std::string& time, const std::string& etag) {
  return {.size = size,
          .modified = http::nanoseconds_of(time),
          .tag = http::bare_tag(etag),
          .hash = http::bare_tag(etag)};
}

Version version_of(const http::Response& response, uint64_t size) {
  return version_with(size, response.header("last-modified"), response.header("etag"));
}

uint64_t size_in(const std::string& text) {
  return static_cast<uint64_t>(parse_integer(text).value_or(0));
}

class S3Object final : public http::Resource {
 public:
  S3Object(Client& client, std::string key) : client_(client), key_(std::move(key)) {}

  http::Response attempt(http::Request request) override {
    return client_.attempt({.key = key_, .request = std::move(request)});
  }
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response) override {
    client_.refuse(purpose, response);
  }
  [[nodiscard]] Version version_in(const http::Response& response, uint64_t size) const override {
    return version_of(response, size);
  }

 private:
  Client& client_;
  std::string key_;
};

class S3Bucket final : public objects::Bucket {
 public:
  explicit S3Bucket(std::string name) : client_(std::move(name)) {}

  [[nodiscard]] const std::string& name() const override { return client_.name(); }
  [[nodiscard]] std::string url_of(const std::string& key) const override {
    return client_.url_of(key);
  }
  [[nodiscard]] bool has_had_success() const override { return client_.has_had_success(); }

  std::optional<objects::MarkedVersion> head(const std::string& key) override {
    const http::Response response =
        client_.send("open", {.key = key, .request = {.method = "HEAD"}});
    if (response.status == 404) return std::nullopt;
    if (!response.is_ok()) client_.refuse("open", key, response);
    return objects::MarkedVersion{version_of(response, size_in(response.header("content-length"))),
                                  response.header(kMarkHeader)};
  }

  SourcePtr open(const std::string& key, std::string label) override {
    return http::open_remote(std::move(label), std::make_unique<S3Object>(client_, key));
  }

  std::unique_ptr<objects::Upload> start_upload(objects::NewObject object,
                                                objects::Outbox& outbox) override {
    return s3::start_upload(client_, std::move(object), outbox);
  }

  // Returns no uploads if the credentials lack permission to list them.
  std::vector<std::string> uploads_in_progress(const std::string& prefix) override {
    const http::Response response =
        client_.send("list", {.query = {{"uploads", ""}, {"prefix", prefix}}});
    const http::XmlElement root = http::transport().parse_xml(response.body);
    std::vector<std::string> keys;
    for (const http::XmlElement& item : root.children) {
      const auto age = http::age_of(item.text_of("Initiated"), response);
      if (item.name == "Upload" && age && *age < std::chrono::days(1))
        keys.push_back(item.text_of("Key"));
    }
    return keys;
  }

  // Many servers ignore the condition on a DELETE, so each attempt first checks the version by
  // HEAD.
  bool erase(const std::string& key, const Version& seen, const Guard& guard) override {
    const http::Response response = http::with_retries({"delete", url_of(key)}, [&] {
      http::Response found = client_.attempt({.key = key, .request = {.method = "HEAD"}});
      if (!found.is_ok()) return found;
      if (version_of(found, 0).tag != seen.tag) return http::Response{.status = 412};
      return client_.attempt_adapting(
          {.key = key,
           .request = {.method = "DELETE", .headers = {condition_of(seen)}},
           .guard = guard});
    });
    if (response.status == 412) return false;
    if (!response.is_ok() && response.status != 404) client_.refuse("delete", key, response);
    return true;
  }

  void discard(const std::string& key) override {
    const http::Response response =
        client_.send("delete", {.key = key, .request = {.method = "DELETE"}});
    if (!response.is_ok() && response.status != 404) client_.refuse("delete", key, response);
  }

  std::optional<objects::LockObject> read_lock(const std::string& key) override {
    const http::Response response = client_.send("lock", {.key = key});
    if (error_code(response) == "NoSuchKey") return std::nullopt;
    if (!response.is_ok()) client_.refuse("lock", key, response);
    return objects::LockObject{response.body, version_of(response, response.body.size()),
                               http::age_of(response.header("last-modified"), response)};
  }

  bool write_lock(const std::string& key, const std::string& text,
                  const std::optional<Version>& seen) override {
    const http::Response response = client_.send(
        "lock",
        {.key = key, .request = {.method = "PUT", .headers = {condition_of(seen)}, .body = text}});
    if (!response.is_ok() && !is_conflict(response)) client_.refuse("lock", key, response);
    return response.is_ok();
  }

  [[nodiscard]] Conditions conditions() const override {
    return client_.has_refused_condition() ? Conditions::ignored : conditions_.load();
  }
  void note_conditions(Conditions found) override { conditions_ = found; }

 private:
  objects::Page list_page(const std::string& prefix, objects::Depth depth,
                          const std::string& token) override {
    Call call{.query = {{"list-type", "2"}, {"encoding-type", "url"}, {"prefix", prefix}}};
    if (stops_at_slashes(depth)) call.query["delimiter"] = "/";
    if (depth == objects::Depth::first_object) call.query["max-keys"] = "1";
    if (!token.empty()) call.query["continuation-token"] = token;
    const std::string url = url_of(prefix);
    const http::Purpose purpose{"list", url};
    const http::Response response =
        http::with_retries(purpose, [&] { return client_.attempt(call); });
    if (!response.is_ok()) client_.refuse(purpose, response);

    const http::XmlElement root = http::transport().parse_xml(response.body);
    const bool has_more = root.text_of("IsTruncated") == "true";
    objects::Page page{.next_token = has_more ? root.text_of("NextContinuationToken") : ""};
    if (root.name != "ListBucketResult" || (has_more && is_one_of(page.next_token, {"", token}))) {
      purpose.fail(Cause::other, "the answer is not S3's listing. Is AWS_ENDPOINT_URL right?");
    }
    const auto decoded = [is_encoded = root.text_of("EncodingType") == "url"](std::string key) {
      if (!is_encoded) return key;
      std::ranges::replace(key, '+', ' ');
      return http::percent_decode(key);
    };
    for (const http::XmlElement& item : root.children) {
      if (item.name == "CommonPrefixes") page.prefixes.push_back(decoded(item.text_of("Prefix")));
      if (item.name != "Contents") continue;
      page.objects.emplace_back(decoded(item.text_of("Key")),
                                version_with(size_in(item.text_of("Size")),
                                             item.text_of("LastModified"), item.text_of("ETag")));
    }
    return page;
  }

  Client client_;
  std::atomic<Conditions> conditions_ = Conditions::untested;
};

}  // namespace

Store& s3_store() {
  static const std::unique_ptr<Store> store = objects::make_object_store(
      {.variables = {"AWS_", "CKAVG_S3_"},
       .connect = [](const std::string& name) { return std::make_unique<S3Bucket>(name); }});
  return *store;
}

}  // namespace ckavg::s3
