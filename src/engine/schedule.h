// The order in which chunks are started. A chunk's position is computed from its number, because a
// terabyte has too many chunks to list.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ckavg {

struct ChunkPlace {
  size_t job;
  uint64_t chunk;  ///< Within the job.
};

/// Numbers the chunks of several jobs consecutively, and maps a number back to its job and chunk.
class ChunkSequence {
 public:
  void add(size_t job, uint64_t chunks);
  [[nodiscard]] uint64_t total() const { return ends_.empty() ? 0 : ends_.back(); }
  [[nodiscard]] ChunkPlace locate(uint64_t number) const;

 private:
  std::vector<size_t> jobs_;
  std::vector<uint64_t> ends_;
};

/// Filesystems let one thread at a time write to a file, and copying is mostly writing. So that
/// threads do not queue, the schedule mixes a file's copies evenly among its sums, and works on two
/// files at a time. Each input is still read front to back, in at most two places.
class Schedule {
 public:
  /// If `in_order`, nothing is mixed, and each file is written from its start to its end.
  explicit Schedule(bool in_order = false) : in_order_(in_order) {}

  /// Appends a job that writes to `file`. Files are numbered from 0, and must be added in order.
  void add(size_t job, uint64_t chunks, size_t file, bool is_copy);
  [[nodiscard]] uint64_t total() const { return order_.total(); }
  [[nodiscard]] ChunkPlace locate(uint64_t number) const;

 private:
  bool in_order_;
  std::vector<std::array<ChunkSequence, 2>> pairs_;  // For each pair of files.
  ChunkSequence order_;  // Each job of this sequence is a pair of files.
};

}  // namespace ckavg
