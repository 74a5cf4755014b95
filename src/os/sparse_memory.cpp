#include "os/sparse_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace ckavg {
namespace {

char* reserve_addresses(void* at, uint64_t size) {
  void* start = ::mmap(at, size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(start);
}

}  // namespace

SparseMemory::SparseMemory(uint64_t size) : bytes_(reserve_addresses(nullptr, size), size) {}

SparseMemory::~SparseMemory() { ::munmap(bytes_.data(), bytes_.size()); }

std::span<char> SparseMemory::claim(uint64_t offset, uint64_t size) {
  const uint64_t within_page = offset % static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
  if (::mprotect(bytes_.data() + offset - within_page, within_page + size,
                 PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  return bytes_.subspan(offset, size);
}

void SparseMemory::discard_before(uint64_t end) {
  constexpr uint64_t kStep = uint64_t{1} << 20U;  // A multiple of any page size.
  end = end / kStep * kStep;
  if (end <= discarded_) return;
  reserve_addresses(bytes_.data() + discarded_, end - discarded_);
  discarded_ = end;
}

}  // namespace ckavg
