#pragma once

#include <cstdint>
#include <functional>

namespace ckavg {

/// The number of threads to use when the caller asks for `requested`, or for 0 to have it chosen.
/// It is fewer where the limit on open files would not allow so many.
unsigned thread_count(unsigned requested);

/// Calls `task(index, thread)` for each index below `count`, starting them in order.
///
/// Meanwhile the calling thread calls `poll`, or else `check_stop`, about ten times a second. If
/// that or a task throws, no more tasks start, those that wait for a store are stopped, and the
/// exception of the lowest index is thrown again here.
void parallel_for(uint64_t count, unsigned threads,
                  const std::function<void(uint64_t index, unsigned thread)>& task,
                  const std::function<void()>& poll = {});

}  // namespace ckavg
