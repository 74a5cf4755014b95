// Bounds on the memory and work that a file can demand, so that a damaged or hostile file is
// refused before it fills the memory. Each bound is far above what real checkpoints need.
// docs/guarantees.md lists the bounds.
#pragma once

#include <cstdint>
#include <string_view>

namespace ckavg {

struct Limit {
  uint64_t most;
  std::string_view wording;  ///< Completes "the limit of ..." in the error message.

  void check(uint64_t found) const {
    if (found > most) refuse();
  }
  [[noreturn]] void refuse() const;
};

/// Checks a running total against a limit. `spend` throws if the total would exceed the limit.
class Allowance {
 public:
  explicit Allowance(const Limit& limit) : limit_(limit) {}

  void spend(uint64_t amount) {
    if (amount > limit_.most - spent_) limit_.refuse();
    spent_ += amount;
  }

 private:
  Limit limit_;
  uint64_t spent_ = 0;
};

namespace limits {

constexpr uint64_t kMiB = uint64_t{1} << 20U;

constexpr Limit kTensors{2'000'000, "2 million tensors or records in a file"};
constexpr Limit kRank{64, "64 dimensions in a tensor"};
constexpr Limit kPartComparisons{1'000'000'000, "1 billion comparisons between a tensor's parts"};
constexpr Limit kNamingWork{512 * kMiB, "512 MiB of names and of paths to them"};

constexpr Limit kPickleBytes{2048 * kMiB, "2 GiB for a pickle"};
constexpr Limit kPickleGraph{1024 * kMiB, "1 GiB for a pickle's objects"};
constexpr Limit kPickleDepth{2000, "2,000 levels in a pickle"};

constexpr Limit kSafetensorsHeader{100'000'000, "100 MB for a safetensors header"};
constexpr Limit kIndexBytes{256 * kMiB, "256 MiB for an index, a directory or a side file"};
constexpr Limit kJsonValues{20'000'000, "20 million values in JSON"};
constexpr Limit kJsonDepth{200, "200 levels in JSON"};

constexpr Limit kYamlBytes{16 * kMiB, "16 MiB for a YAML file"};
constexpr Limit kNesting{100, "100 levels in YAML or HDF5"};
constexpr Limit kArrayHeader{kMiB / 16, "64 KiB for a NumPy header or a name in a tar"};
constexpr Limit kRanks{100'000, "100,000 ranks"};
constexpr Limit kListing{2'000'000, "2 million names in a remote listing"};

constexpr Limit kBacktracking{10'000'000, "10 million steps in matching a regular expression"};

constexpr Limit kTensorFlowMessage{32 * kMiB, "32 MiB for an object graph or a state file"};

/// Deflate cannot compress by more than this ratio, so a file that states a higher one is damaged.
constexpr Limit kInflation{1032, "1,032 inflated bytes for each stored one"};

/// The same for zstd, in which four bytes can stand for a run of 128 KiB.
constexpr Limit kZstdRatio{32'768, "32,768 bytes for each stored one under zstd"};
constexpr Limit kZstdWindow{128 * kMiB, "128 MiB for a window of zstd"};
constexpr Limit kTreeDepth{100, "100 levels in a tree of JAX's"};

}  // namespace limits
}  // namespace ckavg
