#include "store/sink.h"

#include <algorithm>
#include <stdexcept>

namespace ckavg {
namespace {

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

std::unique_ptr<Sink> memory_sink(std::vector<char>& bytes, uint64_t size) {
  return std::make_unique<MemorySink>(bytes, size);
}

}  // namespace ckavg
