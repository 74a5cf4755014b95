#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "engine/tensor_reader.h"
#include "model/value.h"

namespace ckavg {

/// Caches the low-rank factors of the few values that are being written, as float32. Every chunk of
/// a LowRank needs the same factors, so the threads share one copy.
class FactorCache {
 public:
  using Floats = std::shared_ptr<const std::vector<float>>;

  /// The factors of one matrix of a LowRank.
  struct Factors {
    std::vector<Floats> lefts;  ///< Each update's whole left tensor.
    /// Each update's whole right tensor, kept for the module's other experts.
    std::vector<Floats> rights;

    /// The right factors of all the updates, concatenated along the rank, in the panel layout that
    /// `Product` describes.
    std::vector<float> panels;
    uint64_t rank = 0;
  };

  explicit FactorCache(size_t panel_width) : panel_width_(panel_width) {}

  /// Returns the factors of one expert's matrix, reading them on a miss. `low_rank` must outlive
  /// the cache.
  std::shared_ptr<const Factors> get(const LowRank& low_rank, uint64_t expert, uint64_t columns,
                                     TensorReader& reader);

  /// Tells the cache that one chunk may need this many LowRanks.
  void make_room_for(size_t count);

  /// Returns all the elements of a tensor, in row-major order.
  static std::vector<float> read_whole(const Tensor& tensor, TensorReader& reader);

 private:
  struct Slot {
    const LowRank* low_rank = nullptr;
    uint64_t expert = 0;
    std::mutex mutex;  // Held while `factors` is loaded.
    std::shared_ptr<const Factors> factors;
  };

  std::shared_ptr<Slot> slot_for(const LowRank& low_rank, uint64_t expert);
  Floats floats_of(const Tensor& tensor, TensorReader& reader);

  size_t panel_width_;
  std::mutex mutex_;
  size_t per_chunk_ = 1;
  std::list<std::shared_ptr<Slot>> slots_;  // The most recently used slot comes first.
  std::unordered_map<const Tensor*, std::weak_ptr<const std::vector<float>>> tensors_;
};

}  // namespace ckavg
