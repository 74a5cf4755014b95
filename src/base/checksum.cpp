#include "base/checksum.h"

#include <fmt/format.h>
#include <isa-l/crc.h>

#include <algorithm>
#include <array>

// ISA-L has had these functions since 2.32, but declares them in no header. With an older ISA-L the
// weak symbols are null.
extern "C" {
[[gnu::weak]] decltype(crc32_gzip_refl) crc32_gzip_refl_avx2;
[[gnu::weak]] decltype(crc32_iscsi) crc32_iscsi_avx2;
}

namespace ckavg {
namespace {

// Returns the faster of two versions of a CRC function. ISA-L picks its 256-bit loops only on
// processors that have GFNI, although the loops do not use GFNI. That choice halves the speed on
// AMD's Zen 3, and makes checksums the largest cost of an average there.
template <typename Function>
Function* fastest(Function* usual, [[maybe_unused]] Function* wide) {
#ifdef __x86_64__
  if (wide != nullptr && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq") &&
      !__builtin_cpu_supports("gfni")) {
    return wide;
  }
#endif
  return usual;
}

// Polynomials over GF(2) modulo a CRC's generator, bit-reversed: the top bit is x^0. Appending n
// bytes multiplies a checksum by x^(8n). None of ckavg's libraries offers this multiplication for
// both CRCs.
class CrcField {
 public:
  explicit constexpr CrcField(uint32_t generator) : generator_(generator) {
    uint32_t power = kOne >> 8U;
    for (uint32_t& entry : byte_shifts_) {
      entry = power;
      power = multiply(power, power);
    }
  }

  // The ledgers of a sum's inputs all shift by the same size in turn, so the last power is kept.
  [[nodiscard]] uint32_t shift(uint32_t value, uint64_t bytes) const {
    thread_local Power last{};
    if (last.field != this || last.bytes != bytes) {
      last = {this, bytes, kOne};
      for (size_t bit = 0; bytes != 0; ++bit, bytes >>= 1U) {
        if ((bytes & 1U) != 0) last.value = multiply(last.value, byte_shifts_.at(bit));
      }
    }
    return multiply(last.value, value);
  }

 private:
  static constexpr uint32_t kOne = 0x80000000;

  struct Power {
    const CrcField* field;
    uint64_t bytes;
    uint32_t value;  // x^(8 * bytes)
  };

  [[nodiscard]] constexpr uint32_t multiply(uint32_t a, uint32_t b) const {
    uint32_t product = 0;
    for (; a != 0; a <<= 1U) {
      product ^= (a >> 31U) * b;
      b = (b >> 1U) ^ ((b & 1U) * generator_);
    }
    return product;
  }

  uint32_t generator_;
  std::array<uint32_t, 64> byte_shifts_{};  // Entry k is x^(8 * 2^k).
};

constexpr CrcField kCrc32(0xedb88320);
constexpr CrcField kCrc32c(0x82f63b78);

}  // namespace

uint32_t checksum(Crc kind, std::string_view bytes, uint32_t before) {
  static auto* const crc32 = fastest(crc32_gzip_refl, crc32_gzip_refl_avx2);
  static auto* const crc32c = fastest(crc32_iscsi, crc32_iscsi_avx2);
  // ISA-L's CRC32C takes a mutable pointer and an int, and leaves the inversions to its caller.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  if (kind == Crc::crc32) return crc32(before, data, bytes.size());
  constexpr size_t kStep = size_t{1} << 30U;
  for (size_t done = 0; done < bytes.size(); done += kStep) {
    const auto count = static_cast<int>(std::min(kStep, bytes.size() - done));
    before = ~crc32c(data + done, count, ~before);
  }
  return before;
}

uint32_t concatenate(Crc kind, uint32_t first, uint32_t second, uint64_t second_size) {
  return (kind == Crc::crc32 ? kCrc32 : kCrc32c).shift(first, second_size) ^ second;
}

uint32_t checksum_of_zeros(Crc kind, uint64_t size) { return concatenate(kind, ~0U, ~0U, size); }

std::string digest_of(std::string_view text) {
  return fmt::format("{:08x}{:08x}", checksum(Crc::crc32, text), checksum(Crc::crc32c, text));
}

void ChecksumLedger::add(uint64_t offset, std::string_view bytes) {
  add_known(offset, bytes.size(), checksum(kind_, bytes));
}

bool ChecksumLedger::add_known(uint64_t offset, uint64_t size, uint32_t checksum) {
  if (size == 0) return false;
  const Run run{offset + size, checksum};
  const std::scoped_lock lock(mutex_);
  const auto next = runs_.lower_bound(offset);
  if (next != runs_.end() && next->first < run.end) return false;
  if (next != runs_.begin() && std::prev(next)->second.end > offset) return false;
  const auto added = runs_.emplace_hint(next, offset, run);
  merge_with_next(added);
  if (added != runs_.begin()) merge_with_next(std::prev(added));
  return true;
}

void ChecksumLedger::merge_with_next(Runs::iterator run) {
  const auto next = std::next(run);
  if (next == runs_.end() || next->first != run->second.end) return;
  run->second = {next->second.end, concatenate(kind_, run->second.checksum, next->second.checksum,
                                               next->second.end - next->first)};
  runs_.erase(next);
}

std::optional<uint32_t> ChecksumLedger::total() const {
  if (size_ == 0) return 0;
  const std::scoped_lock lock(mutex_);
  const auto first = runs_.find(0);
  if (first == runs_.end() || first->second.end != size_) return std::nullopt;
  return first->second.checksum;
}

std::vector<ChecksumLedger::Gap> ChecksumLedger::gaps() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Gap> found;
  uint64_t covered = 0;
  for (const auto& [start, run] : runs_) {
    if (start > covered) found.push_back({covered, start - covered});
    covered = run.end;
  }
  if (covered < size_) found.push_back({covered, size_ - covered});
  return found;
}

}  // namespace ckavg
