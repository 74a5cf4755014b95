#include "store/source.h"

#include "base/fail.h"
#include "base/text.h"
#include "store/fetch.h"

namespace ckavg {
namespace {

std::atomic<int64_t> slow_sources = 0;

class MemorySource final : public Source {
 public:
  MemorySource(std::string label, std::string_view bytes, std::shared_ptr<const void> owner)
      : Source(std::move(label), bytes.size()), bytes_(bytes), owner_(std::move(owner)) {}

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    bytes_.copy(out.data(), out.size(), offset);
  }

  std::string_view bytes_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

void Source::check_range(uint64_t offset, uint64_t count) const {
  if (offset <= size_ && count <= size_ - offset) return;
  fail(ErrorKind::corrupt,
       "{} is truncated or damaged: it has {}, but {} more should start at byte {}. Was its save "
       "or download cut short?",
       quote(label_), count_of(size_, "byte"), count, offset);
}

void Source::read(uint64_t offset, std::span<char> out) const {
  check_range(offset, out.size());
  while (!out.empty()) {
    const std::shared_ptr<Block> block = block_at(offset);
    if (!block) {
      read_within_bounds(offset, out);
      return;
    }
    const size_t count = block->copy_to(offset, out);
    offset += count;
    out = out.subspan(count);
  }
}

std::shared_ptr<Block> Source::block_at(uint64_t offset) const {
  // Search only a few blocks back. Blocks seldom overlap, and missing one costs only an extra read.
  constexpr int kMostTried = 8;
  const std::scoped_lock lock(mutex_);
  auto after = blocks_.upper_bound(offset);
  for (int tried = 0; tried < kMostTried && after != blocks_.begin(); ++tried) {
    if ((--after)->second->span().end() > offset) return after->second;
  }
  return nullptr;
}

bool Source::any_is_slow() { return slow_sources > 0; }

void Source::set_delay(std::chrono::nanoseconds delay) const {
  const bool was_slow = delay_.exchange(delay).count() > 0;
  if (was_slow != (delay.count() > 0)) slow_sources += was_slow ? -1 : 1;
}

std::string Source::read(uint64_t offset, uint64_t count) const {
  check_range(offset, count);
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

SourcePtr source_from_bytes(std::string label, std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return source_from_memory(std::move(label), *owner, owner);
}

SourcePtr source_from_memory(std::string label, std::string_view bytes,
                             std::shared_ptr<const void> owner) {
  return std::make_shared<MemorySource>(std::move(label), bytes, std::move(owner));
}

}  // namespace ckavg
