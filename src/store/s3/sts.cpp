#include "store/s3/sts.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"
#include "store/http/client.h"
#include "store/http/url.h"

namespace ckavg::s3 {
namespace {

const http::XmlElement& child_of(const http::XmlElement& parent, std::string_view name) {
  static const http::XmlElement none;
  const auto found = std::ranges::find(parent.children, name, &http::XmlElement::name);
  return found == parent.children.end() ? none : *found;
}

http::AwsKeys ask_for_role(const AwsConfig& config, const AwsProfile& profile,
                           std::map<std::string, std::string> fields,
                           std::optional<http::AwsKeys> signed_by) {
  const std::string role = profile.get("role_arn");
  fields.insert({{"Version", "2011-06-15"},
                 {"RoleArn", role},
                 {"RoleSessionName", profile.get("role_session_name")},
                 {"DurationSeconds", profile.get("duration_seconds")}});
  if (fields["RoleSessionName"].empty()) fields["RoleSessionName"] = "ckavg";
  std::erase_if(fields, [](const auto& field) { return field.second.empty(); });
  const std::string form = http::encode_query(fields);
  const std::string region = config.region().empty() ? "us-east-1" : config.region();
  const std::string endpoint = config.endpoint_of("sts");
  const http::Request request{
      .method = "POST",
      .url = (endpoint.empty() ? aws_endpoint("sts", region) : endpoint) + '/',
      .headers = {"Content-Type: application/x-www-form-urlencoded"},
      .body = form,
      .signed_by = std::move(signed_by),
      .region = region,
      .service = "sts",
      .certificates = config.certificates()};
  const http::Purpose purpose{"assume the role", role};
  const http::Response response =
      http::with_retries(purpose, [&] { return http::attempt(request); });

  const http::XmlElement root = http::transport().parse_xml(response.body);
  // Show only the error's code, since the error's message may repeat the token.
  if (const std::string code = child_of(root, "Error").text_of("Code"); is_plain_name(code)) {
    purpose.fail(Cause::denied, "STS answers " + code);
  }
  if (response.fault != http::Response::Fault::none) purpose.fail(response);
  const http::XmlElement& given =
      child_of(child_of(root, fields["Action"] + "Result"), "Credentials");
  if (given.text_of("AccessKeyId").empty()) {
    purpose.fail(Cause::other, "the answer is not STS's. Is AWS_ENDPOINT_URL_STS right?");
  }
  return {.id = given.text_of("AccessKeyId"),
          .secret = given.text_of("SecretAccessKey"),
          .session_token = given.text_of("SessionToken"),
          .expires = http::parse_time(given.text_of("Expiration")).value_or(INT64_MAX)};
}

}  // namespace

http::AwsKeys assume_role(const AwsConfig& config, const AwsProfile& profile,
                          const http::AwsKeys& source) {
  return ask_for_role(config, profile,
                      {{"Action", "AssumeRole"}, {"ExternalId", profile.get("external_id")}},
                      source);
}

http::AwsKeys assume_role_with_token(const AwsConfig& config, const AwsProfile& profile,
                                     const std::string& token_file) {
  if (profile.get("role_arn").empty() || !is_file(token_file)) {
    fail(ErrorKind::usage, "the web identity token {} {}", quote(token_file),
         is_file(token_file) ? "needs a role. Set AWS_ROLE_ARN" : "does not exist");
  }
  return ask_for_role(config, profile,
                      {{"Action", "AssumeRoleWithWebIdentity"},
                       {"WebIdentityToken", trimmed(read_small_file(token_file))}},
                      std::nullopt);
}

}  // namespace ckavg::s3
