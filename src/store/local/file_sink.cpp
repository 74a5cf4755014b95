#include "store/local/file_sink.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "base/fail.h"
#include "os/platform.h"
#include "os/positional.h"
#include "store/local/input_file.h"

namespace ckavg::local {
namespace {

class FileSink final : public Sink {
 public:
  FileSink(const std::filesystem::path& path, std::string label, uint64_t size, bool durable)
      : label_(std::move(label)),
        durable_(durable),
        descriptor_(Descriptor::open(path, O_WRONLY | O_CREAT)) {
    if (!descriptor_) fail_system("write", label_, errno);
    if (size > 0 && os::reserve_space(descriptor_, size) == os::Outcome::failed) {
      fail_system("write", label_, errno);
    }
  }

  void write(uint64_t offset, std::string_view bytes) override {
    write_fully(descriptor_.get(), offset, bytes, label_);
    if (durable_) start_write_back(offset, bytes.size());
  }

  // A reflink waits for the source's bytes to reach the disk, so it saves time only if the output
  // is flushed too.
  ByteRanges take_over(std::span<const CopiedRun> runs) override {
    ByteRanges shared;
    for (const auto& [source, from, offset, size] : runs) {
      const std::shared_ptr<const Descriptor> file = durable_ ? descriptor_of(*source) : nullptr;
      if (!file || size < kLeastShared || from % kSharedBlock != offset % kSharedBlock) continue;
      const uint64_t skipped = (kSharedBlock - (offset % kSharedBlock)) % kSharedBlock;
      const uint64_t count = (size - skipped) / kSharedBlock * kSharedBlock;
      if (os::share_blocks(*file, from + skipped, descriptor_, offset + skipped, count) ==
          os::Outcome::done) {
        shared.add(offset + skipped, count);
      }
    }
    return shared;
  }

  void finish() override {
    if (durable_ && ::fsync(descriptor_.get()) != 0) fail_system("flush", label_, errno);
    if (!descriptor_.close()) fail_system("write", label_, errno);
  }

 private:
  // Starts flushing written bytes, so that the disk works while the rest is computed. This is only
  // a hint: fsync reports any failure. The flushed range stays one window behind the write, clear
  // of the pages that other threads are still filling.
  void start_write_back(uint64_t offset, uint64_t size) {
    constexpr uint64_t kWindow = uint64_t{8} << 20U;
    const uint64_t window = (offset + size) / kWindow;
    if (window < 2 || window == offset / kWindow) return;
    os::start_write_back(descriptor_, (window - 2) * kWindow, kWindow);
  }

  std::string label_;
  bool durable_;
  Descriptor descriptor_;
};

}  // namespace

std::unique_ptr<Sink> file_sink(const std::filesystem::path& path, std::string label, uint64_t size,
                                bool durable) {
  return std::make_unique<FileSink>(path, std::move(label), size, durable);
}

}  // namespace ckavg::local
