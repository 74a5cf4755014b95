// The order in which chunks are started. They are numbered and not listed, since a terabyte has
// millions.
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

/// Jobs, one after another.
class Lane {
 public:
  void add(size_t job, uint64_t chunks);
  [[nodiscard]] uint64_t total() const { return ends_.empty() ? 0 : ends_.back(); }
  [[nodiscard]] ChunkPlace locate(uint64_t number) const;

 private:
  std::vector<size_t> jobs_;
  std::vector<uint64_t> ends_;
};

/// Filesystems let one thread at a time write to a file, and copying is mostly writing. So that
/// threads do not queue, this mixes a file's copies evenly among its sums, and works on two files
/// at a time. Each input is still read front to back, in at most two places.
class Schedule {
 public:
  /// If `in_order`, nothing is mixed, and each file is written from its start to its end.
  explicit Schedule(bool in_order = false) : in_order_(in_order) {}

  /// Files are numbered from 0, and come in order.
  void add(size_t job, uint64_t chunks, size_t file, bool is_copy);
  [[nodiscard]] uint64_t total() const { return order_.total(); }
  [[nodiscard]] ChunkPlace locate(uint64_t number) const;

 private:
  bool in_order_;
  std::vector<std::array<Lane, 2>> pairs_;  // For each pair of files.
  Lane order_;                              // Its jobs are the pairs.
};

}  // namespace ckavg
