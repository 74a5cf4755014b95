#include <aws/auth/auth.h>
#include <aws/auth/credentials.h>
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

aws_allocator* allocator() {
  static aws_allocator* const ready = [] {
    aws_auth_library_init(aws_default_allocator());
    return aws_default_allocator();
  }();
  return ready;
}

std::string text_of(aws_byte_cursor bytes) { return {bytes.ptr, bytes.ptr + bytes.len}; }

// Creates the bootstrap through which credential providers connect to their servers.
aws_client_bootstrap* make_bootstrap() {
  aws_event_loop_group* loop = aws_event_loop_group_new_default(allocator(), 1, nullptr);
  const aws_host_resolver_default_options resolving{.max_entries = 4, .el_group = loop};
  aws_host_resolver* resolver = aws_host_resolver_new_default(allocator(), &resolving);
  const aws_client_bootstrap_options options{.event_loop_group = loop, .host_resolver = resolver};
  aws_client_bootstrap* bootstrap = aws_client_bootstrap_new(allocator(), &options);
  aws_host_resolver_release(resolver);
  aws_event_loop_group_release(loop);
  return bootstrap;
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

// Creates AWS's default chain of providers, without the environment's keys and the profiles, which
// ckavg reads itself.
aws_credentials_provider* make_chain() {
  const aws_byte_buf no_text = aws_byte_buf_from_c_str("");
  const aws_credentials_provider_chain_default_options options{
      .bootstrap = make_bootstrap(),
      .profile_collection_cached =
          aws_profile_collection_new_from_buffer(allocator(), &no_text, AWS_PST_CONFIG),
      .profile_name_override = aws_byte_cursor_from_c_str("no profile"),
      .skip_environment_credentials_provider = true};
  // Each provider takes references of its own to what it needs.
  aws_credentials_provider* chain =
      aws_credentials_provider_new_chain_default(allocator(), &options);
  aws_profile_collection_release(options.profile_collection_cached);
  aws_client_bootstrap_release(options.bootstrap);
  return chain;
}

}  // namespace

std::optional<AwsKeys> find_machine_keys() {
  // The chain lasts as long as the process, and so does the thread that it holds.
  static aws_credentials_provider* const chain = make_chain();
  if (chain == nullptr) return std::nullopt;
  auto* answer = new Answer;  // The callback deletes it, perhaps on another thread.
  std::future<std::optional<AwsKeys>> keys = answer->get_future();
  if (aws_credentials_provider_get_credentials(chain, take_answer, answer) != AWS_OP_SUCCESS) {
    take_answer(nullptr, 0, answer);
  }
  return keys.get();
}

}  // namespace ckavg::http
