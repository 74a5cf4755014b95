#include "store/s3/credentials.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <mutex>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/process.h"
#include "store/http/url.h"

namespace ckavg::s3 {
namespace {

using http::AwsKeys;

std::mutex mutex;
std::optional<AwsKeys> found_keys;
int64_t look_again_at = 0;

// AWS's own command knows every way to log in. Nothing that it prints is shown.
std::optional<AwsKeys> ask_aws_command() {
  try {
    const ProcessResult result = run_process(
        {"aws", "configure", "export-credentials", "--format", "process"},
        {.capture = true, .timeout_seconds = 60, .should_stop = current_context().should_stop});
    const auto fields = nlohmann::json::parse(result.output);
    return AwsKeys{.id = fields.at("AccessKeyId"),
                   .secret = fields.at("SecretAccessKey"),
                   .session_token = fields.value("SessionToken", ""),
                   .expires = http::parse_time(fields.value("Expiration", "")).value_or(INT64_MAX)};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    return std::nullopt;
  }
}

// aws-c-auth's chain lacks single sign-on, and would go on to the machine's own role.
std::optional<AwsKeys> look_for_keys() {
  const http::Transport& library = http::transport();
  for (const char* setting : {"sso_session", "sso_start_url", "login_session"}) {
    if (!library.aws_profile_setting(setting).empty()) return ask_aws_command();
  }
  const std::optional<AwsKeys> keys = library.find_aws_keys();
  return keys ? keys : ask_aws_command();
}

std::optional<AwsKeys> find_keys() {
  AwsKeys named = {.id = trimmed(environment({"AWS_ACCESS_KEY_ID"})),
                   .secret = trimmed(environment({"AWS_SECRET_ACCESS_KEY"})),
                   .session_token = trimmed(environment({"AWS_SESSION_TOKEN"}))};
  if (!named.id.empty() && !named.secret.empty()) return named;
  const std::scoped_lock lock(mutex);
  const int64_t now = std::time(nullptr);
  if (now < look_again_at) return found_keys;
  found_keys = look_for_keys();
  // Well before they expire, but not for every request.
  const int64_t lifetime = found_keys ? found_keys->expires - now : INT64_MAX;
  look_again_at = now + std::clamp<int64_t>(lifetime / 2, 1, 600);
  return found_keys;
}

}  // namespace

std::optional<AwsKeys> current_keys() {
  if (is_switched_on("AWS_NO_SIGN_REQUEST")) return std::nullopt;
  std::optional<AwsKeys> keys = find_keys();
  // These two go into headers, where a line break would start another one.
  if (keys && (keys->id + keys->session_token).find_first_of("\r\n") != std::string::npos) {
    fail(ErrorKind::usage, "the AWS access key or session token has a line break in it");
  }
  return keys;
}

}  // namespace ckavg::s3
