// What the current call asked for, for code that is too far down to be handed its options. A read
// that waits for a network must still notice that the user has pressed Ctrl-C.
#pragma once

#include <cstdint>
#include <functional>

#include "ckavg/options.h"

namespace ckavg {

struct Context {
  uint64_t buffer = RunOptions::kDefaultBuffer;
  std::function<bool()> should_stop;

  /// Nothing interrupts tidying up, so it gives up early on a server that does not answer.
  bool is_tidying_up = false;
  static Context for_tidying_up() { return {.is_tidying_up = true}; }
};

/// Each thread has its own. Code that starts a thread passes the buffer on, and gives the thread a
/// `should_stop` of its own, since the caller's may be called only on the calling thread.
const Context& current_context();

/// Makes a context the thread's own for as long as this lives.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  Context context_;
  const Context* outer_;
};

/// Throws an `interrupted` Error if the current context says to stop.
void check_stop();

/// Sleeps, and meanwhile calls `check_stop` about ten times a second.
void pause_for(double seconds);

}  // namespace ckavg
