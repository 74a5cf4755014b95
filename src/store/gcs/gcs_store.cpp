#include "store/gcs/gcs_store.h"

#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "store/gcs/client.h"
#include "store/gcs/gcs_upload.h"
#include "store/http/remote_file.h"
#include "store/object/object_store.h"

namespace ckavg::gcs {
namespace {

// One generation of an object.
class GcsObject final : public http::Resource {
 public:
  GcsObject(Client& client, std::string key, const Metadata& metadata)
      : client_(client), key_(std::move(key)), version_(metadata.version), crc_(metadata.crc()) {}

  http::Response attempt(http::Request request) override {
    if (version_.size == 0) return {.status = 200};
    Call call{.path = client_.path_of(key_),
              .query = condition_of(version_),
              .request = std::move(request)};
    call.query["alt"] = "media";
    http::Response response = client_.attempt(call);
    // A cache on the way may ignore the condition.
    const std::string generation = response.header("x-goog-generation");
    if (response.status / 100 == 2 && !is_one_of(generation, {"", version_.tag})) {
      return {.status = 412};
    }
    return response;
  }
  [[noreturn]] void refuse(http::Purpose purpose, const http::Response& response) override {
    client_.refuse(purpose, response);
  }
  [[nodiscard]] Version version_in(const http::Response& /*first*/,
                                   uint64_t /*size*/) const override {
    return version_;
  }
  [[nodiscard]] bool pins_version() const override { return true; }
  [[nodiscard]] std::optional<uint32_t> crc32c() const override { return crc_; }

 private:
  Client& client_;
  std::string key_;
  Version version_;
  std::optional<uint32_t> crc_;
};

class GcsBucket final : public objects::Bucket {
 public:
  explicit GcsBucket(std::string name) : client_(std::move(name)) {}

  [[nodiscard]] const std::string& name() const override { return client_.name(); }
  [[nodiscard]] std::string url_of(const std::string& key) const override {
    return client_.url_of(key);
  }
  [[nodiscard]] bool has_had_success() const override { return client_.has_had_success(); }
  [[nodiscard]] bool uploads_pieces() const override { return true; }

  // Conditional writes are part of this API, and testing them would use up the one write a second
  // that the lock object allows.
  [[nodiscard]] Conditions conditions() const override { return Conditions::heeded; }

  std::optional<objects::MarkedVersion> head(const std::string& key) override {
    return client_.describe(key);
  }

  // Takes two requests, because a download does not report all of the metadata. Starts again if the
  // object is replaced between the two.
  SourcePtr open(const std::string& key, std::string label) override {
    constexpr int kMostTries = 5;
    const http::Purpose purpose{"open", label};
    std::optional<Metadata> found = client_.describe(key);
    for (int tries = 1;; ++tries) {
      if (!found) {
        check_exists();
        purpose.fail(Cause::missing, "there is no such object");
      }
      if (found->encoding == "gzip") http::refuse_as_compressed(purpose, found->encoding);
      try {
        return http::open_remote(label, std::make_unique<GcsObject>(client_, key, *found));
      } catch (const Error& error) {
        if (tries == kMostTries || is_no_fault_of_the_file(error)) throw;
        const Version tried = found->version;
        found = client_.describe(key);
        if (found && found->version == tried) throw;
      }
    }
  }

  std::unique_ptr<objects::Upload> start_upload(objects::NewObject object,
                                                objects::Outbox& outbox) override {
    return gcs::start_upload(client_, std::move(object), outbox);
  }

  bool erase(const std::string& key, const Version& seen, const objects::Guard& guard) override {
    return client_.erase(key, condition_of(seen), guard);
  }

  void discard(const std::string& key) override { client_.erase(key, {}, {}); }

  // The lock's text is also stored as its mark, in the metadata, so one request returns the text,
  // the generation and the age.
  std::optional<objects::LockObject> read_lock(const std::string& key) override {
    const std::optional<Metadata> found = client_.describe(key);
    if (!found) return std::nullopt;
    return objects::LockObject{found->mark, found->version, found->age};
  }

  bool write_lock(const std::string& key, const std::string& text,
                  const std::optional<Version>& seen) override {
    const http::Response response = client_.insert(key, text, text, seen, {});
    if (!response.is_ok() && response.status != 412) client_.refuse("lock", key, response);
    return response.is_ok();
  }

 private:
  // Throws if the bucket does not exist. A missing bucket and a missing object both give 404, and a
  // listing tells them apart.
  void check_exists() try {
    if (!has_had_success()) list("", objects::Depth::first_object);
  } catch (const objects::Forbidden&) {  // NOLINT(bugprone-empty-catch): so the bucket exists.
  }

  objects::Page list_page(const std::string& prefix, objects::Depth depth,
                          const std::string& token) override {
    Call call{.path = client_.path_of(),
              .query = {{"prefix", prefix},
                        {"fields",
                         "kind,nextPageToken,prefixes,items(name,size,generation,timeCreated,"
                         "updated,md5Hash,crc32c)"}}};
    if (stops_at_slashes(depth)) call.query["delimiter"] = "/";
    if (depth == objects::Depth::first_object) call.query["maxResults"] = "1";
    if (!token.empty()) call.query["pageToken"] = token;
    const http::Response response = client_.send("list", prefix, call);
    const Json answer = Json::parse(response.body, nullptr, false);
    if (!response.is_ok() || !answer.is_object()) client_.refuse("list", prefix, response);

    objects::Page page{.next_token = text_of(answer, "nextPageToken")};
    for (const Json& item : field_of(answer, "items")) {
      page.objects.emplace_back(text_of(item, "name"), Metadata::of(item).version);
    }
    for (const Json& folder : field_of(answer, "prefixes")) {
      if (folder.is_string()) page.prefixes.push_back(folder);
    }
    return page;
  }

  Client client_;
};

}  // namespace

Store& gcs_store() {
  static const std::unique_ptr<Store> store = objects::make_object_store(
      {.variables = {"GOOGLE_", "CLOUDSDK_", "GCE_", "NO_GCE_", "STORAGE_EMULATOR_", "CKAVG_GCS_"},
       .connect = [](const std::string& name) { return std::make_unique<GcsBucket>(name); }});
  return *store;
}

}  // namespace ckavg::gcs
