#include "store/sink.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.h"
#include "os/descriptor.h"
#include "os/positional.h"

namespace ckavg {
namespace {

class FileSink final : public Sink {
 public:
  FileSink(const std::filesystem::path& path, std::string label, uint64_t size, bool durable)
      : label_(std::move(label)),
        durable_(durable),
        descriptor_(Descriptor::open(path, O_WRONLY | O_CREAT)) {
    if (!descriptor_) fail_system("write", label_, errno);
    // Not every filesystem can reserve space. Only a refusal for want of it is a failure.
    if (size > 0 && ::fallocate(descriptor_.get(), 0, 0, static_cast<off_t>(size)) != 0 &&
        (errno == ENOSPC || errno == EFBIG || errno == EDQUOT)) {
      fail_system("write", label_, errno);
    }
  }

  void write(uint64_t offset, std::string_view bytes) override {
    write_fully(descriptor_.get(), offset, bytes, label_);
    if (durable_) start_write_back(offset, bytes.size());
  }

  void finish() override {
    if (durable_ && ::fsync(descriptor_.get()) != 0) fail_system("flush", label_, errno);
    if (!descriptor_.close()) fail_system("write", label_, errno);
  }

 private:
  // Lets the disk work while the rest is computed. It is only a hint: fsync reports any failure.
  // It stays a window behind, clear of the pages that other threads are still filling.
  void start_write_back(uint64_t offset, uint64_t size) {
    constexpr uint64_t kWindow = uint64_t{8} << 20U;
    const uint64_t window = (offset + size) / kWindow;
    if (window < 2 || window == offset / kWindow) return;
    ::sync_file_range(descriptor_.get(), static_cast<off_t>((window - 2) * kWindow), kWindow,
                      SYNC_FILE_RANGE_WRITE);
  }

  std::string label_;
  bool durable_;
  Descriptor descriptor_;
};

class MemorySink final : public Sink {
 public:
  MemorySink(std::vector<char>& bytes, uint64_t size) : bytes_(bytes) { bytes_.assign(size, 0); }

  void write(uint64_t offset, std::string_view bytes) override {
    if (offset + bytes.size() > bytes_.size()) throw std::logic_error("a write passes the output");
    std::ranges::copy(bytes, bytes_.data() + offset);
  }

  void finish() override {}

 private:
  std::vector<char>& bytes_;
};

}  // namespace

std::unique_ptr<Sink> file_sink(const std::filesystem::path& path, std::string label, uint64_t size,
                                bool durable) {
  return std::make_unique<FileSink>(path, std::move(label), size, durable);
}

std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size) {
  return std::make_unique<MemorySink>(bytes, size);
}

}  // namespace ckavg
