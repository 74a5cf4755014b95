#pragma once

#include <span>
#include <vector>

#include "model/tensor.h"

namespace ckavg {

/// Holds a tensor's pieces as rows of numbers, in a third of the memory that a vector of Piece
/// takes.
class PieceTable {
 public:
  /// `pieces` must be sorted by where they start along `axis`.
  PieceTable(std::span<const Piece> pieces, Shape shape, size_t axis);

  /// Returns every piece that overlaps `box`, and perhaps others, in their original order. For the
  /// whole tensor, returns all the pieces, including those that have no elements.
  std::vector<Piece> operator()(const Box& box) const;

 private:
  Shape shape_;
  size_t axis_;
  uint64_t longest_ = 1;  // The largest extent of a piece along the axis.
  std::vector<uint64_t> starts_;
  std::vector<RecordPtr> records_;
  std::vector<uint64_t> rows_;  // Each piece's offset, origin, extent and strides.
};

}  // namespace ckavg
