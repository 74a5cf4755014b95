#pragma once

#include <cstdint>
#include <memory>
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

/// Writes into `bytes`, which must outlive it.
std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size);

}  // namespace ckavg
