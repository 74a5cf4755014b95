#include <aws/auth/auth.h>
#include <aws/auth/credentials.h>
#include <aws/common/string.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/sdkutils/aws_profile.h>

#include <algorithm>
#include <future>
#include <memory>

#include "store/http/module/module.h"

namespace ckavg::http {
namespace {

using AwsString = std::unique_ptr<aws_string, decltype(&aws_string_destroy)>;

aws_allocator* allocator() {
  static aws_allocator* const ready = [] {
    aws_auth_library_init(aws_default_allocator());
    return aws_default_allocator();
  }();
  return ready;
}

std::string text_of(aws_byte_cursor bytes) { return {bytes.ptr, bytes.ptr + bytes.len}; }

// The providers that ask a server make their connections through this.
aws_client_bootstrap* make_bootstrap() {
  aws_event_loop_group* loop = aws_event_loop_group_new_default(allocator(), 1, nullptr);
  const aws_host_resolver_default_options resolving{.max_entries = 4, .el_group = loop};
  const aws_client_bootstrap_options options{
      .event_loop_group = loop,
      .host_resolver = aws_host_resolver_new_default(allocator(), &resolving)};
  return aws_client_bootstrap_new(allocator(), &options);
}

using Answer = std::promise<std::optional<AwsKeys>>;

void take_answer(aws_credentials* found, int /*error*/, void* waiting) {
  const std::unique_ptr<Answer> answer(static_cast<Answer*>(waiting));
  if (found == nullptr || aws_credentials_is_anonymous(found)) {
    answer->set_value(std::nullopt);
    return;
  }
  const uint64_t expires = aws_credentials_get_expiration_timepoint_seconds(found);
  answer->set_value(
      AwsKeys{.id = text_of(aws_credentials_get_access_key_id(found)),
              .secret = text_of(aws_credentials_get_secret_access_key(found)),
              .session_token = text_of(aws_credentials_get_session_token(found)),
              .expires = static_cast<int64_t>(std::min<uint64_t>(expires, INT64_MAX))});
}

}  // namespace

std::optional<AwsKeys> find_aws_keys() {
  // These last as long as the process, and so does the thread that they hold.
  static const aws_credentials_provider_chain_default_options options{.bootstrap =
                                                                          make_bootstrap()};
  static aws_credentials_provider* const chain =
      aws_credentials_provider_new_chain_default(allocator(), &options);
  if (chain == nullptr) return std::nullopt;
  auto* answer = new Answer;  // The callback deletes it, perhaps on another thread.
  std::future<std::optional<AwsKeys>> keys = answer->get_future();
  if (aws_credentials_provider_get_credentials(chain, take_answer, answer) != AWS_OP_SUCCESS) {
    take_answer(nullptr, 0, answer);
  }
  return keys.get();
}

std::string aws_profile_setting(const std::string& name) {
  const AwsString file(aws_get_config_file_path(allocator(), nullptr), aws_string_destroy);
  const AwsString chosen(aws_get_profile_name(allocator(), nullptr), aws_string_destroy);
  const AwsString key(aws_string_new_from_c_str(allocator(), name.c_str()), aws_string_destroy);
  if (!file || !chosen) return {};
  const std::unique_ptr<aws_profile_collection, decltype(&aws_profile_collection_release)> profiles(
      aws_profile_collection_new_from_file(allocator(), file.get(), AWS_PST_CONFIG),
      aws_profile_collection_release);
  const aws_profile* profile =
      profiles ? aws_profile_collection_get_profile(profiles.get(), chosen.get()) : nullptr;
  const aws_profile_property* setting =
      profile != nullptr ? aws_profile_get_property(profile, key.get()) : nullptr;
  return setting != nullptr ? aws_string_c_str(aws_profile_property_get_value(setting)) : "";
}

}  // namespace ckavg::http
