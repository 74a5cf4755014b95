// Moves the bytes of a layout: read, sum, checksum, write.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "engine/arithmetic.h"
#include "engine/verifier.h"
#include "model/layout.h"
#include "store/sink.h"

namespace ckavg {

using OpenSink = std::function<std::unique_ptr<Sink>(const OutputFile&)>;

/// Smaller chunks spend their time in system calls, and larger ones leave a core's own cache.
constexpr uint64_t kChunkBytes = uint64_t{256} << 10U;

/// Writes every file of `layout` to the sink that `open_sink` gives for it, and returns warnings
/// about the values. The bytes depend neither on the threads nor on `chunk_bytes`.
Diagnostics run_engine(Layout& layout, const Arithmetic& arithmetic, const OpenSink& open_sink,
                       const RunOptions& options, uint64_t chunk_bytes = kChunkBytes);

/// Reads what `verifier` has not yet seen of its records, and checks that no file has changed.
void finish_verifying(Verifier& verifier, const RunOptions& options);

/// Reads all of each record, and gives their checksums.
std::vector<uint32_t> checksums_of(std::span<const RecordPtr> records, Crc kind,
                                   const RunOptions& options);

/// Throws if the caller has asked to stop.
void check_interrupt(const RunOptions& options);

}  // namespace ckavg
