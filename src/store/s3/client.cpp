#include "store/s3/client.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"
#include "store/s3/aws_config.h"

namespace ckavg::s3 {
namespace {

using http::percent_encode;
using http::Purpose;
using http::Response;

constexpr const char* kKeysNeeded =
    "access is denied, and no keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
    "AWS_PROFILE";
constexpr const char* kRightsNeeded =
    "access is denied. Reading needs s3:GetObject and s3:ListBucket, and writing also "
    "s3:PutObject, "
    "s3:DeleteObject and s3:AbortMultipartUpload. The bucket may also demand "
    "AWS_REQUEST_PAYER=requester, or AWS_SERVER_SIDE_ENCRYPTION";

std::string message_in(const Response& response) {
  return http::transport().parse_xml(response.body).text_of("Message");
}

// Adds `header` with the value of the environment variable, if the variable is set.
void add_header(std::vector<std::string>& headers, const char* header, const char* variable) {
  const std::string value = trimmed(environment({variable}));
  if (value != printable(value)) fail(ErrorKind::usage, "{} has a line break in it", variable);
  if (!value.empty()) headers.push_back(fmt::format("{}: {}", header, value));
}

bool blames_region(const Response& response) {
  return response.status == 301 ||
         is_one_of(error_code(response), {"AuthorizationHeaderMalformed", "TemporaryRedirect",
                                          "IllegalLocationConstraintException"});
}

// Returns the bucket's region as an error response names it, or "".
std::string region_named_in(const Response& response) {
  std::string region = response.header("x-amz-bucket-region");
  if (region.empty()) region = http::transport().parse_xml(response.body).text_of("Region");
  return is_plain_name(region) && !contains(region, ".") ? region : "";
}

bool is_condition(const std::string& header) { return header.starts_with("If-"); }
bool is_checksum(const std::string& header) { return header.starts_with("x-amz-checksum-"); }

}  // namespace

std::string error_code(const Response& response) {
  if (!contains(std::string_view(response.body).substr(0, 4096), "<Error")) return {};
  const http::XmlElement root = http::transport().parse_xml(response.body);
  return root.name == "Error" && is_plain_name(root.text_of("Code")) ? root.text_of("Code") : "";
}

std::string condition_of(const std::optional<Version>& seen) {
  return seen ? fmt::format("If-Match: \"{}\"", seen->tag) : "If-None-Match: *";
}

bool is_conflict(const Response& response) {
  return response.status == 412 || error_code(response) == "NoSuchKey";
}

// Google sends the code NotImplemented with the status 400.
bool is_not_implemented(const Response& response) {
  return response.status == 501 || error_code(response) == "NotImplemented";
}

Client::Client(std::string name) : name_(std::move(name)) {
  if (!is_plain_name(name_)) {
    fail(ErrorKind::usage, "{} is not a bucket's name. The form is s3://BUCKET/KEY", quote(name_));
  }
  const AwsConfig config;
  const AwsProfile& profile = config.profile();
  endpoint_ = config.endpoint_of("s3");
  certificates_ = config.certificates();
  region_ = config.region().empty() ? "us-east-1" : config.region();
  // AWS's certificate does not cover a name with dots, and most other servers expect a path.
  const std::string style = lowercase(profile.get({"CKAVG_S3_ADDRESSING"}, "s3.addressing_style"));
  is_name_in_host_ =
      endpoint_.empty() ? style != "path" && !contains(name_, ".") : style == "virtual";
  const std::string checksums =
      profile.get({"AWS_REQUEST_CHECKSUM_CALCULATION"}, "request_checksum_calculation");
  if (lowercase(checksums) == "when_required") checksums_ = Checksums::none;
  if (is_switched_on("AWS_REQUEST_PAYER") ||
      lowercase(environment({"AWS_REQUEST_PAYER"})) == "requester") {
    common_headers_.emplace_back("x-amz-request-payer: requester");
  }
  add_header(creation_headers_, "x-amz-server-side-encryption", "AWS_SERVER_SIDE_ENCRYPTION");
  if (creation_headers_.empty() && !environment({"AWS_SSE_KMS_KEY_ID"}).empty()) {
    creation_headers_.emplace_back("x-amz-server-side-encryption: aws:kms");
  }
  add_header(creation_headers_, "x-amz-server-side-encryption-aws-kms-key-id",
             "AWS_SSE_KMS_KEY_ID");
}

std::string Client::url_of(const std::string& key) const {
  return key.empty() ? "s3://" + name_ : fmt::format("s3://{}/{}", name_, key);
}

std::string Client::address_of(const Call& call, const std::string& region) const {
  std::string url = endpoint_.empty() ? aws_endpoint("s3", region) : endpoint_;
  if (is_name_in_host_) {
    url.insert(url.find("://") + 3, name_ + '.');
  } else {
    url += '/' + name_;
  }
  url += '/' + percent_encode(call.key, "/");
  return call.query.empty() ? url : url + '?' + http::encode_query(call.query);
}

Response Client::exchange(const Call& call, const std::string& region) {
  if (call.guard) call.guard();
  http::Request request = call.request;
  request.url = address_of(call, region);
  request.signed_by = keys_.current();
  request.region = region;
  request.certificates = certificates_;
  std::ranges::copy(common_headers_, std::back_inserter(request.headers));
  if (call.query.contains("uploads") ? request.method == "POST"
                                     : request.method == "PUT" && call.query.empty()) {
    std::ranges::copy(creation_headers_, std::back_inserter(request.headers));
  }
  Response response = http::attempt(request);
  if (request.signed_by && response.status == 400 && error_code(response) == "ExpiredToken" &&
      keys_.replace(*request.signed_by)) {
    request.signed_by = keys_.current();
    response = http::attempt(request);
  }
  // A gateway may redirect a read to a CDN. The redirected request is sent unsigned, and without
  // the session token.
  const bool is_read = request.method == "GET" && !call.key.empty();
  if (!is_read || (response.status != 302 && response.status != 303)) return response;
  request.signed_by.reset();
  request.headers = call.request.headers;
  return http::follow(request, std::move(response), "");
}

// Returns the bucket's real region if the response shows that `used` was wrong. Returns ""
// otherwise, or if the real region cannot be learned.
std::string Client::right_region(const Response& response, const std::string& used) {
  if (response.status != 301 && response.status != 307 && response.status != 400) return {};
  std::string region = region_named_in(response);
  // Even a refusal of HeadBucket names the region.
  if (region.empty() && blames_region(response)) {
    region = region_named_in(exchange({.request = {.method = "HEAD"}}, used));
  }
  return region == used ? "" : region;
}

// A 400 can mean an expired token or another region, but the response to a HEAD has no body that
// says so. A GET of the same key has such a body, so it either removes the cause or explains it.
Response Client::attempt(const Call& call) {
  Response response = attempt_in_right_region(call);
  if (response.status != 400 || call.request.method != "HEAD") return response;
  Response explained =
      attempt_in_right_region({.key = call.key, .request = {.headers = {"Range: bytes=0-0"}}});
  if (explained.status == 400 || http::is_transient(explained)) return explained;
  return attempt_in_right_region(call);
}

Response Client::attempt_in_right_region(const Call& call) {
  std::unique_lock lock(mutex_);
  const std::string region = region_;
  lock.unlock();
  Response response = exchange(call, region);
  if (const std::string right = right_region(response, region); !right.empty()) {
    lock.lock();
    region_ = right;
    lock.unlock();
    response = exchange(call, right);
  }
  if (response.status / 100 == 2) has_had_success_ = true;

  // For a slow write the server sends the status 200 at once, and reports a failure only in the
  // body.
  const bool may_be_error = response.status / 100 != 2 || call.request.method != "GET";
  const std::string code = may_be_error ? error_code(response) : "";
  if (code == "PreconditionFailed") response.status = 412;
  if (response.status == 200 && !code.empty()) response.status = 500;
  // After a conflict a plain write may be repeated, but a multipart upload can never be completed.
  const bool is_passing_conflict =
      code == "ConditionalRequestConflict" && !call.query.contains("uploadId");
  if (is_passing_conflict || is_one_of(code, {"RequestTimeout", "IncompleteBody", "BadDigest",
                                              "OperationAborted", "XAmzContentChecksumMismatch"})) {
    response.fault = Response::Fault::transient;
    response.reason = "the server answers " + code;
  }
  return response;
}

// Like `attempt`, but retries without the quotes in If-Match if the condition failed although the
// ETag matches. Ceph compares a write's If-Match with the unquoted ETag, so a quoted one always
// fails.
Response Client::attempt_with_etag_fallback(Call call) {
  const auto condition = std::ranges::find_if(call.request.headers, [](const std::string& header) {
    return header.starts_with("If-Match");
  });
  if (condition == call.request.headers.end()) return attempt(call);
  if (!needs_bare_etags_) {
    Response response = attempt(call);
    if (response.status != 412) return response;
    Response there = attempt({.key = call.key, .request = {.method = "HEAD"}});
    if (http::is_transient(there)) return there;
    if (*condition != condition_of(Version{.tag = http::bare_tag(there.header("etag"))})) {
      return response;
    }
  }
  std::erase(*condition, '"');
  Response response = attempt(call);
  if (response.is_ok()) needs_bare_etags_ = true;
  return response;
}

// "Not implemented" does not say which feature is missing. So retry without the checksum, then
// without the condition, and only then without both.
Response Client::attempt_adapting(const Call& call) {
  Response response = attempt_with_etag_fallback(call);
  for (const auto& [drops_checksum, drops_condition] :
       {std::pair{true, false}, {false, true}, {true, true}}) {
    if (!is_not_implemented(response)) break;
    Call plainer = call;
    if (drops_checksum && std::erase_if(plainer.request.headers, is_checksum) == 0) continue;
    if (drops_condition && std::erase_if(plainer.request.headers, is_condition) == 0) continue;
    response = attempt_with_etag_fallback(std::move(plainer));
    if (!response.is_ok()) continue;
    if (drops_checksum) downgrade_checksums(Checksums::none);
    // Callers check the version just before writing, which has to suffice. A refused DELETE is not
    // noted, since few servers support conditional deletes.
    if (drops_condition && call.request.method != "DELETE") has_refused_condition_ = true;
  }
  return response;
}

Response Client::send(std::string_view action, const Call& call) {
  return http::with_retries({action, url_of(call.key)}, [&] { return attempt_adapting(call); });
}

void Client::refuse(std::string_view action, const std::string& key, const Response& response) {
  refuse({action, url_of(key)}, response);
}

// Shows only the error's code. The error's other fields repeat the request, with the session token.
void Client::refuse(Purpose purpose, const Response& response) {
  const std::string code = error_code(response);
  if (code == "NoSuchBucket") {
    purpose.fail(Cause::missing, endpoint_.empty() ? "there is no such bucket. For a store other "
                                                     "than AWS, set AWS_ENDPOINT_URL"
                                                   : "there is no such bucket");
  }
  if (response.status == 404 && is_one_of(code, {"", "NoSuchKey"})) {
    purpose.fail(Cause::missing, "there is no such object");
  }
  if (code == "InvalidObjectState") purpose.fail(Cause::other, "it is archived. Restore it first");
  if (code == "RequestTimeTooSkewed") purpose.fail(Cause::denied, "this machine's clock is wrong");
  if (is_one_of(code, {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken",
                       "InvalidTokenId", "ExpiredToken", "TokenRefreshRequired"})) {
    purpose.fail(Cause::denied,
                 fmt::format("the server rejects the keys ({}). Check AWS_ACCESS_KEY_ID, "
                             "AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE",
                             code));
  }
  if (code.starts_with("KMS.") || (!code.empty() && contains(message_in(response), "kms:"))) {
    purpose.fail(
        Cause::denied,
        "the object's KMS key may not be used. Reading needs kms:Decrypt, and writing also "
        "kms:GenerateDataKey");
  }
  if (response.status == 401 || response.status == 403) {
    throw objects::Forbidden(purpose.message(keys_.current() ? kRightsNeeded : kKeysNeeded));
  }
  if (response.status / 100 == 3) {
    purpose.fail(Cause::other, "the server redirects. Check AWS_REGION and AWS_ENDPOINT_URL");
  }
  if (!code.empty()) purpose.fail(Cause::other, "the server answers " + code);
  purpose.fail(response);
}

}  // namespace ckavg::s3
