#include "store/gcs/access_token.h"

#include <algorithm>
#include <ctime>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/process.h"
#include "store/files.h"
#include "store/gcs/json_fields.h"
#include "store/gcs/jwt.h"
#include "store/http/client.h"
#include "store/http/url.h"

namespace ckavg::gcs {
namespace {

constexpr const char* kTokenServer = "https://oauth2.googleapis.com/token";
constexpr int64_t kHour = 3600;

// Whether `text` is safe in an HTTP header, where a line break would start another header.
bool is_one_word(const std::string& text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
}

std::optional<AccessToken> token_in(const http::Response& response) {
  const Json answer = parse_object(response.body);
  if (!response.is_ok() || !is_one_word(text_of(answer, "access_token"))) return std::nullopt;
  const int64_t life = parse_integer(text_of(answer, "expires_in")).value_or(kHour);
  return AccessToken{.text = text_of(answer, "access_token"),
                     .expires = std::time(nullptr) + std::clamp<int64_t>(life, 0, 24 * kHour)};
}

class CredentialsFile {
 public:
  explicit CredentialsFile(std::string path)
      : path_(std::move(path)), fields_(parse_object(read_small_file(path_))) {
    if (get("type").empty()) {
      fail(ErrorKind::usage, "{} should be Google's credentials, as JSON in UTF-8 with a \"type\"",
           quote(path_));
    }
  }

  [[nodiscard]] AccessToken token() const {
    AccessToken token = get("type") == "service_account"   ? of_service_account()
                        : get("type") == "authorized_user" ? of_user()
                                                           : from_gcloud();
    const std::string named = trimmed(environment({"GOOGLE_CLOUD_QUOTA_PROJECT"}));
    const std::string project = named.empty() ? get("quota_project_id") : named;
    if (is_one_word(project)) token.quota_project = project;
    return token;
  }

 private:
  [[nodiscard]] std::string get(const char* field) const { return text_of(fields_, field); }
  [[nodiscard]] http::Purpose purpose() const { return {"log in with", path_}; }

  [[nodiscard]] AccessToken of_service_account() const {
    Json header = {{"alg", "RS256"}, {"typ", "JWT"}};
    if (!get("private_key_id").empty()) header["kid"] = get("private_key_id");
    const int64_t now = std::time(nullptr);
    const Json claims = {{"iss", get("client_email")},
                         {"scope", "https://www.googleapis.com/auth/devstorage.read_write"},
                         {"aud", kTokenServer},
                         {"iat", now},
                         {"exp", now + kHour}};
    const auto assertion = signed_jwt(header.dump(), claims.dump(), get("private_key"));
    if (!assertion) fail(ErrorKind::usage, "the private_key in {} is no RSA key", quote(path_));
    return ask(
        {{"grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"}, {"assertion", *assertion}},
        "Check that the key still exists, and that this machine's clock is right");
  }

  [[nodiscard]] AccessToken of_user() const {
    return ask({{"grant_type", "refresh_token"},
                {"client_id", get("client_id")},
                {"client_secret", get("client_secret")},
                {"refresh_token", get("refresh_token")}},
               "Run 'gcloud auth application-default login'");
  }

  [[nodiscard]] AccessToken ask(const std::map<std::string, std::string>& fields,
                                std::string_view advice) const {
    const std::string form = http::encode_query(fields);
    const http::Request request{.method = "POST",
                                .url = get("token_uri").empty() ? kTokenServer : get("token_uri"),
                                .headers = {"Content-Type: application/x-www-form-urlencoded"},
                                .body = form};
    const http::Response response =
        http::with_retries(purpose(), [&] { return http::attempt(request); });
    if (const std::optional<AccessToken> token = token_in(response)) return *token;
    if (response.fault != http::Response::Fault::none) purpose().fail(response);
    // Show only the error's code, since the error's description may repeat the request's secrets.
    purpose().fail(Cause::denied,
                   fmt::format("Google gives no token ({}). {}",
                               quote(text_of(parse_object(response.body), "error")), advice));
  }

  // Federated and impersonated accounts have many forms, and gcloud knows them all.
  [[nodiscard]] AccessToken from_gcloud() const {
    std::string printed;
    try {
      const ProcessResult result = run_process(
          {"gcloud", "auth", "application-default", "print-access-token"},
          {.capture = true, .timeout_seconds = 60, .should_stop = current_context().should_stop});
      if (result.failure.empty()) printed = trimmed(result.output);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
    }
    if (!is_one_word(printed)) {
      purpose().fail(Cause::denied,
                     fmt::format("credentials of the type {} need gcloud, and 'gcloud auth "
                                 "application-default print-access-token' gives no token",
                                 quote(get("type"))));
    }
    // gcloud does not say how long the token lasts. The usual lifetime is an hour.
    return {.text = printed, .expires = std::time(nullptr) + (kHour / 2)};
  }

  std::string path_;
  Json fields_;
};

std::optional<AccessToken> token_of_machine() {
  if (is_switched_on("NO_GCE_CHECK")) return std::nullopt;
  const std::string host = trimmed(environment({"GCE_METADATA_HOST", "GCE_METADATA_ROOT"}));
  const http::Request request{
      .url = fmt::format("http://{}/computeMetadata/v1/instance/service-accounts/default/token",
                         host.empty() ? "metadata.google.internal" : host),
      .headers = {"Metadata-Flavor: Google"},
      .bypasses_proxy = true,
      .patience_seconds = 3};
  // Outside Google's cloud nothing answers, so retry only if a server has answered.
  return token_in(http::with_retries({"get a token from", "Google's metadata server"}, [&] {
    const http::Response response = http::attempt(request);
    return response.status == 0 ? http::Response() : response;
  }));
}

}  // namespace

std::optional<AccessToken> find_access_token() {
  const std::string named = environment({"GOOGLE_APPLICATION_CREDENTIALS"});
  if (!named.empty() && !is_file(named)) {
    fail(ErrorKind::usage,
         "GOOGLE_APPLICATION_CREDENTIALS should name a file, but there is no file at that path");
  }
  const std::string folder = environment({"CLOUDSDK_CONFIG"});
  const std::string usual = (folder.empty() ? environment({"HOME"}) + "/.config/gcloud" : folder) +
                            "/application_default_credentials.json";
  if (named.empty() && !is_file(usual)) return token_of_machine();
  return CredentialsFile(named.empty() ? usual : named).token();
}

}  // namespace ckavg::gcs
