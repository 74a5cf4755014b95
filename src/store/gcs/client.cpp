#include "store/gcs/client.h"

#include <openssl/evp.h>

#include <array>
#include <span>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "store/http/url.h"
#include "store/object/lease.h"
#include "store/object/upload.h"

namespace ckavg::gcs {
namespace {

using http::Purpose;
using http::Response;

std::string emulator() { return trimmed(environment({"STORAGE_EMULATOR_HOST"})); }

// Google's libraries take an emulator's address with or without a scheme and the API's path.
std::string find_origin() {
  std::string origin =
      emulator().empty() ? trimmed(environment({"CKAVG_GCS_ENDPOINT"})) : emulator();
  if (origin.empty()) return "https://storage.googleapis.com";
  if (!contains(origin, "://")) origin.insert(0, emulator().empty() ? "https://" : "http://");
  while (origin.ends_with('/')) origin.pop_back();
  constexpr std::string_view kApi = "/storage/v1";
  return origin.ends_with(kApi) ? origin.substr(0, origin.size() - kApi.size()) : origin;
}

// Returns an error response's message. A download's error is plain text, and any other is JSON.
std::string message_in(const Response& response) {
  const Json answer = parse_object(response.body);
  return answer.empty() ? response.body : text_of(field_of(answer, "error"), "message");
}

}  // namespace

std::optional<uint32_t> Metadata::crc() const {
  const std::vector<unsigned char> digits(crc32c.begin(), crc32c.end());
  std::array<unsigned char, 6> bytes{};
  if (digits.size() != 8 || EVP_DecodeBlock(bytes.data(), digits.data(), 8) < 0)
    return std::nullopt;
  uint32_t number = 0;
  for (const unsigned char byte : std::span(bytes).first(4)) number = (number << 8U) | byte;
  return number;
}

Metadata Metadata::of(const Json& resource) {
  Metadata found;
  found.mark = text_of(field_of(resource, "metadata"), kMarkField);
  found.crc32c = text_of(resource, "crc32c");
  found.encoding = text_of(resource, "contentEncoding");
  // Prefer `timeCreated`, because `updated` also changes with the metadata, as when a lifecycle
  // rule changes the storage class.
  const std::string created = text_of(resource, "timeCreated");
  const std::string size = text_of(resource, "size");
  // An object that was composed has no MD5.
  std::string hash = text_of(resource, "md5Hash");
  if (hash.empty() && !found.crc32c.empty()) hash = found.crc32c + size;
  found.version = {
      .size = static_cast<uint64_t>(parse_integer(size).value_or(0)),
      .modified = http::nanoseconds_of(created.empty() ? text_of(resource, "updated") : created),
      .tag = text_of(resource, "generation"),
      .hash = hash};
  return found;
}

Query condition_of(const std::optional<Version>& seen) {
  return {{"ifGenerationMatch", seen ? seen->tag : "0"}};
}

Json new_resource(const std::string& mark, const std::string& crc32c) {
  Json resource = {{"contentType", "application/octet-stream"}};
  resource["metadata"][kMarkField] = mark;
  if (!crc32c.empty()) resource["crc32c"] = crc32c;
  return resource;
}

Client::Client(std::string name)
    : name_(std::move(name)),
      origin_(find_origin()),
      user_project_(trimmed(environment({"CKAVG_GCS_USER_PROJECT"}))),
      token_([] { return emulator().empty() ? find_access_token() : std::nullopt; }) {
  static const Pattern plain(R"([A-Za-z0-9][A-Za-z0-9._-]{0,221})");
  if (!plain.match(name_.substr(0, 300))) {
    fail(ErrorKind::usage, "{} is not a bucket's name. The form is gs://BUCKET/NAME", quote(name_));
  }
}

std::string Client::url_of(const std::string& key) const {
  return key.empty() ? "gs://" + name_ : fmt::format("gs://{}/{}", name_, key);
}

std::string Client::path_of(const std::string& key) const {
  if (printable(key) != key) {
    fail(ErrorKind::usage, "{} has a control character or is not UTF-8, so Google cannot store it",
         quote(url_of(key)));
  }
  return fmt::format("/storage/v1/b/{}/o{}{}", name_, key.empty() ? "" : "/",
                     http::percent_encode(key));
}

// Never follows a redirect, since that would send the token to another host.
Response Client::attempt(const Call& call) {
  Query query = call.query;
  if (!user_project_.empty()) query["userProject"] = user_project_;
  const auto attempt_as = [&](const std::optional<AccessToken>& token) {
    if (call.guard) call.guard();
    http::Request request = call.request;
    request.url = origin_ + call.path + (query.empty() ? "" : "?") + http::encode_query(query);
    if (token) request.headers.push_back("Authorization: Bearer " + token->text);
    if (token && !token->quota_project.empty()) {
      request.headers.push_back("x-goog-user-project: " + token->quota_project);
    }
    return http::attempt(std::move(request));
  };
  const std::optional<AccessToken> token = token_.current();
  Response response = attempt_as(token);
  if (response.status == 401 && token && token_.replace(*token)) {
    response = attempt_as(token_.current());
  }
  if (response.status / 100 == 2) has_had_success_ = true;
  // Google allows one write a second to each name, so a shorter pause would only waste attempts.
  if (response.status == 429 && call.request.method != "GET") {
    response.headers.emplace("retry-after", "1");
  }
  if (response.status == 400 && contains(lowercase(message_in(response)), "crc32c")) {
    response.fault = Response::Fault::transient;
    response.reason = "the bytes arrive with a different CRC32C than they were sent with";
  }
  return response;
}

Response Client::send(std::string_view action, const std::string& key, const Call& call) {
  return http::with_retries({action, url_of(key)}, [&] { return attempt(call); });
}

void Client::refuse(std::string_view action, const std::string& key, const Response& response) {
  refuse({action, url_of(key)}, response);
}

void Client::refuse(Purpose purpose, const Response& response) {
  if (response.fault != Response::Fault::none) purpose.fail(response);
  const std::string message = message_in(response);
  const std::string said = lowercase(message);
  if (response.status == 404) {
    const bool lacks_bucket = purpose.action == "list" || contains(said, "bucket does not exist");
    purpose.fail(Cause::missing,
                 lacks_bucket ? "there is no such bucket" : "there is no such object");
  }
  if (response.status == 412) purpose.fail(Cause::other, "it changed while it was being read");
  if (contains(said, "requester pays")) {
    purpose.fail(Cause::denied,
                 "the requester pays for this bucket. Name your project in CKAVG_GCS_USER_PROJECT");
  }
  if ((response.status == 401 || response.status == 403) && !token_.current()) {
    throw objects::Forbidden(purpose.message(
        "access is denied, and no credentials were found. Run 'gcloud auth application-default "
        "login', or set GOOGLE_APPLICATION_CREDENTIALS"));
  }
  if (response.status == 401) {
    purpose.fail(
        Cause::denied,
        "the server rejects the token. Check GOOGLE_APPLICATION_CREDENTIALS, or run 'gcloud "
        "auth application-default login'");
  }
  // Google's message names the account and the permission, and holds no secret.
  if (response.status == 403) {
    throw objects::Forbidden(purpose.message(
        fmt::format("access is denied ({}). Reading needs the role Storage Object Viewer, and "
                    "writing Storage Object User",
                    printable(message.substr(0, 300)))));
  }
  if (response.is_ok()) {
    purpose.fail(Cause::other,
                 "the answer is not Google Cloud Storage's. Is STORAGE_EMULATOR_HOST right?");
  }
  purpose.fail(Cause::other, fmt::format("the server answers with status {}: {}", response.status,
                                         quote(message)));
}

std::optional<Metadata> Client::describe(const std::string& key) {
  const Response response = send("open", key, {.path = path_of(key)});
  if (response.status == 404) return std::nullopt;
  const Json resource = parse_object(response.body);
  Metadata found = Metadata::of(resource);
  if (!response.is_ok() || found.version.tag.empty()) refuse("open", key, response);
  found.age = http::age_of(text_of(resource, "updated"), response);
  return found;
}

Response Client::insert(const std::string& key, std::string_view bytes, const std::string& mark,
                        const std::optional<Version>& seen, const objects::Guard& guard) {
  static_cast<void>(path_of(key));  // Throws for a name that JSON cannot hold.
  Json resource = new_resource(mark, objects::in_base64(checksum(Crc::crc32c, bytes)));
  resource["name"] = key;
  const std::string boundary = objects::unique_word();
  const std::string body = fmt::format(
      "--{0}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{1}\r\n"
      "--{0}\r\nContent-Type: application/octet-stream\r\n\r\n{2}\r\n--{0}--\r\n",
      boundary, resource.dump(-1, ' ', true), bytes);
  Call call{.path = "/upload" + path_of(),
            .query = condition_of(seen),
            .request = {.method = "POST",
                        .headers = {"Content-Type: multipart/related; boundary=" + boundary},
                        .body = body},
            .guard = guard};
  call.query["uploadType"] = "multipart";
  return send("write", key, call);
}

bool Client::erase(const std::string& key, Query query, const objects::Guard& guard) {
  const Response response = send("delete", key,
                                 {.path = path_of(key),
                                  .query = std::move(query),
                                  .request = {.method = "DELETE"},
                                  .guard = guard});
  if (response.status == 412) return false;
  if (!response.is_ok() && response.status != 404) refuse("delete", key, response);
  return true;
}

}  // namespace ckavg::gcs
