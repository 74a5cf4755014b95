#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/byte_ranges.h"
#include "store/source.h"

namespace ckavg {

/// The block size of reflinks, by which two files share bytes on disk. Shared bytes must have the
/// same offset within a block in both files.
constexpr uint64_t kSharedBlock = 4096;

/// A reflink of fewer bytes than this costs more than it saves.
constexpr uint64_t kLeastShared = uint64_t{1} << 20U;

/// Consecutive bytes of an output that equal consecutive bytes of an input file.
struct CopiedRun {
  SourcePtr source;
  uint64_t from = 0;    ///< Within the source.
  uint64_t offset = 0;  ///< Within the output.
  uint64_t size = 0;
};

/// An output that is written by position, from any number of threads.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(uint64_t offset, std::string_view bytes) = 0;

  /// Lets the store copy `runs` by itself, by reflinks on a disk or by a copy on the server.
  /// Returns the ranges of the output that the store takes over, which the caller must not write.
  /// Call this at most once, before any write.
  [[nodiscard]] virtual ByteRanges take_over(std::span<const CopiedRun> /*runs*/) { return {}; }

  /// Completes the output. Until this returns, an earlier write may still turn out to have failed.
  virtual void finish() = 0;
};

/// Returns a sink that writes into `bytes`. The vector must outlive the sink.
std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size);

}  // namespace ckavg
