#pragma once

#include <cstdint>
#include <functional>

namespace ckavg {

/// Returns the number of threads to use: `requested`, or a default if `requested` is 0. The number
/// is reduced if the limit on open files would not allow so many.
unsigned thread_count(unsigned requested);

/// Calls `task(index, thread)` for each index below `count`, starting them in order.
///
/// Meanwhile the calling thread calls `poll` (by default `check_stop`) about ten times a second. If
/// `poll` or a task throws, no more tasks start, and tasks that are waiting for a store are
/// interrupted. The exception of `poll`, or else of the failed task with the lowest index, is then
/// rethrown.
void parallel_for(uint64_t count, unsigned threads,
                  const std::function<void(uint64_t index, unsigned thread)>& task,
                  const std::function<void()>& poll = {});

}  // namespace ckavg
