#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace ckavg {

class Source;

/// Filesystems that can let two files share bytes do so in blocks of this size. The bytes must have
/// the same place within their blocks in both files.
constexpr uint64_t kSharedBlock = 4096;

/// For fewer bytes than this, sharing them saves less than it costs.
constexpr uint64_t kLeastShared = uint64_t{1} << 20U;

/// An output that is written by position, from any number of threads.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(uint64_t offset, std::string_view bytes) = 0;

  /// Tries to give the output whole blocks of a source without writing them. If this gives false,
  /// the caller writes them as usual.
  [[nodiscard]] virtual bool share(uint64_t /*offset*/, const Source& /*source*/, uint64_t /*from*/,
                                   uint64_t /*size*/) {
    return false;
  }

  /// Ends the output. Until this returns, a write may yet turn out to have failed.
  virtual void finish() = 0;
};

/// Writes into `bytes`, which must outlive it.
std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size);

}  // namespace ckavg
