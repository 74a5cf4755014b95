// Thread-local settings of the current API call, for low-level code that is not passed the call's
// options. For example, a read that waits for the network must still notice Ctrl-C.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "ckavg/options.h"

namespace ckavg {

class DownloadCache;

struct Context {
  /// The memory budget for reading ahead and uploading, in bytes.
  uint64_t buffer = RunOptions::kDefaultBuffer;
  std::function<bool()> should_stop;

  /// Set during cleanup. Cleanup cannot be interrupted, so its requests are retried only a few
  /// times if a server does not answer.
  bool is_tidying_up = false;

  /// If set, the remote files that are opened keep their downloads in this cache.
  std::shared_ptr<DownloadCache> downloads;

  static Context for_tidying_up() { return {.is_tidying_up = true}; }
};

/// Returns this thread's context. Code that starts a thread passes `buffer` and `downloads` on, but
/// gives the new thread a different `should_stop`, since the user's callback may be called only on
/// the user's thread.
const Context& current_context();

/// Sets this thread's context, and restores the previous one on destruction.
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
