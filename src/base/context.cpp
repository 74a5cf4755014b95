#include "base/context.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/fail.h"

namespace ckavg {
namespace {

thread_local const Context* current = nullptr;

}  // namespace

const Context& current_context() {
  static const Context plain;
  return current != nullptr ? *current : plain;
}

ContextScope::ContextScope(Context context)
    : context_(std::move(context)), outer_(std::exchange(current, &context_)) {}

ContextScope::~ContextScope() { current = outer_; }

void check_stop() {
  const Context& context = current_context();
  if (context.should_stop && context.should_stop()) fail(ErrorKind::interrupted, "interrupted");
}

void pause_for(double seconds) {
  constexpr double kNap = 0.1;
  while (seconds > 0) {
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(seconds, kNap)));
    seconds -= kNap;
    check_stop();
  }
}

}  // namespace ckavg
