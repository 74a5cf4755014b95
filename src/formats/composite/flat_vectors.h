#pragma once

#include <vector>

#include "formats/composite/parted_folder.h"

namespace ckavg {

/// Stored vectors that are read as one, from start to end, and hold tensors in row-major order.
class FlatVectors {
 public:
  explicit FlatVectors(const PartedFolder& folder) : folder_(&folder) {}

  void append(PartedFolder::Stored vector);

  /// The next `count` elements are those of a tensor from its element `start`. Adds their shares.
  void take(const Shape& shape, uint64_t start, uint64_t count,
            std::vector<PartedFolder::Share>& shares);

  /// Passes over padding, which may have been cut off at the end.
  void skip(uint64_t count);

  /// Throws if more than this is left, since then the tensors are not where they were looked for.
  void check_leftover(uint64_t most) const;

 private:
  struct Vector {
    PartedFolder::Stored stored;
    uint64_t size;
  };

  [[noreturn]] void fail_to_fit(std::string_view how) const;

  const PartedFolder* folder_;
  std::vector<Vector> vectors_;
  size_t current_ = 0;
  uint64_t offset_ = 0;  // In the current one.
  uint64_t left_ = 0;
};

}  // namespace ckavg
