#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// An output that is written by position, from any number of threads.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(uint64_t offset, std::string_view bytes) = 0;

  /// Ends the output. Until this returns, a write may yet turn out to have failed.
  virtual void finish() = 0;
};

/// Writes the file at `path`, which errors call `label`. `size` bytes are reserved at once, so that
/// a full disk shows early. If `durable`, `finish` returns only when the bytes are on the disk.
std::unique_ptr<Sink> file_sink(const std::filesystem::path& path, std::string label, uint64_t size,
                                bool durable);

/// Writes into `bytes`, which must outlive it.
std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size);

}  // namespace ckavg
