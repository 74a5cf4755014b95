#pragma once

#include <memory>
#include <vector>

#include "formats/composite/parted_folder.h"

namespace ckavg {

/// A cursor over stored vectors, which are read from start to end as if concatenated. The vectors
/// hold flattened tensors in row-major order, as ZeRO's master weights do.
class FlatVectors {
 public:
  explicit FlatVectors(const PartedFolder& folder) : folder_(&folder) {}

  void append(PartedFolder::Stored vector);

  /// Consumes the next `count` elements, which hold a tensor of `shape` from its element `start`
  /// on. Appends the corresponding shares to `shares`.
  void take(const Shape& shape, uint64_t start, uint64_t count,
            std::vector<PartedFolder::Share>& shares);

  /// Skips `count` elements of padding. Padding that is missing at the very end is no error.
  void skip(uint64_t count);

  /// Throws if more than `most` elements are unread, which means that the tensors were not at the
  /// assumed offsets.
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
  uint64_t offset_ = 0;  // Within the current vector.
  uint64_t left_ = 0;
};

/// Describes by arithmetic a tensor that is flattened and cut into equal pieces, one for each rank,
/// as at ZeRO's stage 3. The last pieces are padded. Each rank has its piece at the same offset in
/// its own vectors.
struct EqualPieces {
  std::shared_ptr<const std::vector<FlatVectors>> ranks;  ///< Each is at the start of its vectors.
  Shape shape;
  uint64_t offset = 0;

  /// The number of elements in each piece, with the padding.
  [[nodiscard]] uint64_t piece_size() const;

  /// Returns the shares of each rank whose piece lies between the first and last elements of `box`.
  [[nodiscard]] std::vector<PartedFolder::Share> operator()(const Box& box) const;

  /// Appends the shares of one rank to `shares`. A rank that holds only padding has none, and nor
  /// has a number past the last rank.
  void add_shares_of(uint64_t rank, std::vector<PartedFolder::Share>& shares) const;
};

}  // namespace ckavg
