#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace ckavg {

class Source;

/// The block size of reflinks, by which two files share bytes on disk. Shared bytes must have the
/// same offset within a block in both files.
constexpr uint64_t kSharedBlock = 4096;

/// A reflink of fewer bytes than this costs more than it saves.
constexpr uint64_t kLeastShared = uint64_t{1} << 20U;

/// An output that is written by position, from any number of threads.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(uint64_t offset, std::string_view bytes) = 0;

  /// Tries to reflink whole blocks of `source`, starting at `from`, into the output at `offset`. If
  /// this returns false, the caller must write the bytes as usual.
  [[nodiscard]] virtual bool share(uint64_t /*offset*/, const Source& /*source*/, uint64_t /*from*/,
                                   uint64_t /*size*/) {
    return false;
  }

  /// Completes the output. Until this returns, an earlier write may still turn out to have failed.
  virtual void finish() = 0;
};

/// Returns a sink that writes into `bytes`. The vector must outlive the sink.
std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size);

}  // namespace ckavg
