#include "cli/signals.h"

#include <atomic>
#include <csignal>
#include <ctime>
#include <initializer_list>

namespace ckavg::cli {
namespace {

std::atomic<int> caught = 0;
std::atomic<std::time_t> caught_at = 0;

void set_handler(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  ::sigaction(number, &action, nullptr);
}

// Opening a huge checkpoint cannot be interrupted, so a second signal more than 3 seconds after the
// first ends the process at once. An earlier repeat does not, because `timeout` sends its signal
// twice.
void request_stop(int number) {
  const std::time_t now = std::time(nullptr);
  if (caught.exchange(number) == 0) caught_at = now;
  if (caught_at != 0 && now > caught_at + 3) resend_caught_signal();
}

}  // namespace

void catch_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited{};
    ::sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler == SIG_IGN) continue;  // As under nohup.
    set_handler(number, request_stop);
  }
  // A handler that does nothing, unlike SIG_IGN, is not inherited by the user's commands.
  for (const int number : {SIGXFSZ, SIGPIPE}) set_handler(number, [](int /*signal*/) {});
}

bool stop_requested() { return caught != 0; }

void resend_caught_signal() {
  if (caught == 0) return;
  set_handler(caught, SIG_DFL);
  (void)std::raise(caught);
}

void end_by_broken_pipe() {
  set_handler(SIGPIPE, SIG_DFL);
  (void)std::raise(SIGPIPE);
}

}  // namespace ckavg::cli
