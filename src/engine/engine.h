// Moves the bytes of a layout: read, sum, checksum, write.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "engine/scan.h"
#include "model/layout.h"
#include "store/sink.h"

namespace ckavg {

using OpenSink = std::function<std::unique_ptr<Sink>(const OutputFile&)>;

/// Smaller chunks spend their time in system calls, and larger chunks do not fit a core's own
/// cache.
constexpr uint64_t kChunkBytes = uint64_t{256} << 10U;

/// Controls how the work is cut up and ordered. Has no effect on the output's bytes.
struct Pacing {
  uint64_t chunk_bytes = kChunkBytes;

  /// The sinks upload in parts, and hold each part in memory until it is complete. The engine then
  /// writes each file from start to end, and leaves half of --buffer to the sinks.
  bool is_sent_in_parts = false;
};

/// Writes every file of `layout` to the sink that `open_sink` returns for that file, and returns
/// warnings about the values. The bytes depend neither on the threads nor on the pacing.
Diagnostics run_engine(Layout& layout, const OpenSink& open_sink, const RunOptions& options,
                       Pacing pacing = {});

/// Throws if the caller has asked to stop.
void check_interrupt(const RunOptions& options);

}  // namespace ckavg
