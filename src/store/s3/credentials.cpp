#include "store/s3/credentials.h"

#include <nlohmann/json.hpp>

#include <set>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/process.h"
#include "store/http/url.h"
#include "store/s3/aws_config.h"
#include "store/s3/sts.h"

namespace ckavg::s3 {
namespace {

using http::AwsKeys;

[[noreturn]] void fail_to_get_keys(const AwsProfile& profile, const std::string& why) {
  throw Error(ErrorKind::io,
              fmt::format("cannot get the keys of the AWS profile {}: {}. For a public bucket, set "
                          "AWS_NO_SIGN_REQUEST=1",
                          quote(profile.name), why),
              Cause::denied);
}

// Runs `command` and parses the keys that it prints. Returns nullopt on failure. The output is
// never shown, since it may hold a key.
std::optional<AwsKeys> keys_printed_by(const std::vector<std::string>& command) {
  try {
    const ProcessResult result = run_process(
        command,
        {.capture = true, .timeout_seconds = 60, .should_stop = current_context().should_stop});
    if (!result.failure.empty()) return std::nullopt;
    auto fields = nlohmann::json::parse(result.output);
    const auto optional = [&](const char* name) {
      return fields[name].is_null() ? "" : fields[name].get<std::string>();
    };
    return AwsKeys{.id = fields.at("AccessKeyId"),
                   .secret = fields.at("SecretAccessKey"),
                   .session_token = optional("SessionToken"),
                   .expires = http::parse_time(optional("Expiration")).value_or(INT64_MAX)};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    return std::nullopt;
  }
}

// Returns the AWS CLI command that prints keys. The CLI supports every way to log in.
std::vector<std::string> aws_command() {
  return {"aws", "configure", "export-credentials", "--format", "process"};
}

AwsKeys keys_of_login(const AwsProfile& profile) {
  std::vector<std::string> command = aws_command();
  command.push_back("--profile=" + profile.name);
  if (const std::optional<AwsKeys> keys = keys_printed_by(command)) return *keys;
  fail_to_get_keys(profile,
                   "'aws configure export-credentials' gives no keys. Log in with the aws "
                   "command, as by 'aws sso login'");
}

std::optional<AwsKeys> complete_keys(AwsKeys keys, const std::string& where) {
  if (keys.id.empty()) return std::nullopt;
  if (keys.secret.empty()) {
    fail(ErrorKind::usage, "{} has AWS_ACCESS_KEY_ID, but no AWS_SECRET_ACCESS_KEY", where);
  }
  return keys;
}

std::optional<AwsKeys> keys_in_environment() {
  return complete_keys(
      {.id = trimmed(environment({"AWS_ACCESS_KEY_ID"})),
       .secret = trimmed(environment({"AWS_SECRET_ACCESS_KEY"})),
       .session_token = trimmed(environment({"AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"}))},
      "the environment");
}

std::optional<AwsKeys> keys_written_in(const AwsProfile& profile) {
  const std::string token = profile.get("aws_session_token");
  return complete_keys({.id = profile.get("aws_access_key_id"),
                        .secret = profile.get("aws_secret_access_key"),
                        .session_token = token.empty() ? profile.get("aws_security_token") : token},
                       "the AWS profile " + quote(profile.name));
}

// A profile's keys may be those of a role, which is assumed with the keys of another profile.
class ProfileChain {
 public:
  explicit ProfileChain(const AwsConfig& config) : config_(config) {}

  std::optional<AwsKeys> keys_of(const AwsProfile& profile) {
    if (profile.get("role_arn").empty() || !profile.get("web_identity_token_file").empty()) {
      return own_keys_of(profile);
    }
    if (!profile.get("mfa_serial").empty()) return keys_of_login(profile);
    return assume_role(config_, profile, source_keys_of(profile));
  }

 private:
  // Returns the profile's keys from any source that needs no other keys.
  [[nodiscard]] std::optional<AwsKeys> own_keys_of(const AwsProfile& profile) const {
    const auto has = [&](const char* setting) { return !profile.get(setting).empty(); };
    if (const std::optional<AwsKeys> keys = keys_of_web_identity(profile)) return keys;
    if (has("sso_session") || has("sso_start_url")) return keys_of_login(profile);
    if (profile.has_keys_in_credentials_file) return keys_written_in(profile);
    if (has("login_session")) return keys_of_login(profile);
    if (!has("credential_process")) return keys_written_in(profile);
    const auto keys = keys_printed_by({"/bin/sh", "-c", profile.get("credential_process")});
    if (!keys) fail_to_get_keys(profile, "its credential_process fails, or prints no keys");
    return keys;
  }

  // The environment's web identity counts only for the profile that the user chose.
  [[nodiscard]] std::optional<AwsKeys> keys_of_web_identity(AwsProfile profile) const {
    if (visited_.empty()) {
      for (const auto& [variable, setting] :
           {std::pair{"AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file"},
            {"AWS_ROLE_ARN", "role_arn"},
            {"AWS_ROLE_SESSION_NAME", "role_session_name"}}) {
        profile.settings[setting] = profile.get({variable}, setting);
      }
    }
    const std::string token_file = profile.get("web_identity_token_file");
    if (token_file.empty()) return std::nullopt;
    return assume_role_with_token(config_, profile, token_file);
  }

  AwsKeys source_keys_of(const AwsProfile& role) {
    const std::string profile_name = role.get("source_profile");
    const std::string source = lowercase(role.get("credential_source"));
    if (profile_name.empty() == source.empty()) {
      fail_to_get_keys(role, "its role_arn needs either a source_profile or a credential_source");
    }
    if (!visited_.insert(role.name).second)
      fail_to_get_keys(role, "its source_profile leads back to itself");
    std::optional<AwsKeys> keys;
    if (!profile_name.empty()) {
      const AwsProfile profile = config_.find(profile_name, "source_profile");
      // A source profile with static keys ends the chain, so a profile can be its own source.
      keys = keys_written_in(profile) ? own_keys_of(profile) : keys_of(profile);
    } else if (source == "environment") {
      keys = keys_in_environment();
    } else if (is_one_of(source, {"ec2instancemetadata", "ecscontainer"})) {
      keys = http::transport().find_machine_keys();
    }
    if (!keys) fail_to_get_keys(role, "the source of its role has no keys");
    return *keys;
  }

  const AwsConfig& config_;
  std::set<std::string> visited_;
};

}  // namespace

std::optional<AwsKeys> find_keys() {
  if (is_switched_on("AWS_NO_SIGN_REQUEST")) return std::nullopt;
  std::optional<AwsKeys> keys = keys_in_environment();
  if (!keys) {
    const AwsConfig config;
    keys = ProfileChain(config).keys_of(config.profile());
  }
  if (!keys) keys = http::transport().find_machine_keys();
  if (!keys) keys = keys_printed_by(aws_command());  // For a build without aws-c-auth.
  // The key ID and the token go into headers, where a line break would start another header.
  if (keys && (keys->id + keys->session_token).find_first_of("\r\n") != std::string::npos) {
    fail(ErrorKind::usage, "the AWS access key or session token has a line break in it");
  }
  return keys;
}

}  // namespace ckavg::s3
