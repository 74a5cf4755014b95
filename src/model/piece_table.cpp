#include "model/piece_table.h"

#include <algorithm>
#include <iterator>

namespace ckavg {

PieceTable::PieceTable(std::span<const Piece> pieces, Shape shape, size_t axis)
    : shape_(std::move(shape)), axis_(axis) {
  starts_.reserve(pieces.size());
  records_.reserve(pieces.size());
  rows_.reserve(pieces.size() * (1 + (3 * shape_.size())));
  for (const Piece& piece : pieces) {
    longest_ = std::max(longest_, piece.box.extent[axis]);
    starts_.push_back(piece.box.origin[axis]);
    records_.push_back(piece.record);
    rows_.push_back(piece.offset);
    for (const Shape* numbers : {&piece.box.origin, &piece.box.extent, &piece.strides}) {
      std::ranges::copy(*numbers, std::back_inserter(rows_));
    }
  }
}

std::vector<Piece> PieceTable::operator()(const Box& box) const {
  const auto first_from = [&](uint64_t start) {
    return static_cast<size_t>(std::ranges::lower_bound(starts_, start) - starts_.begin());
  };
  const uint64_t start = box.origin[axis_];
  const size_t first = first_from(start - std::min(start, longest_ - 1));
  const size_t end = box.extent == shape_ ? starts_.size() : first_from(start + box.extent[axis_]);
  const size_t rank = shape_.size();
  std::vector<Piece> pieces;
  pieces.reserve(end - first);
  for (size_t i = first; i < end; ++i) {
    const uint64_t* row = &rows_[i * (1 + (3 * rank))];
    const auto part = [&](size_t n) {
      return Shape(row + 1 + (n * rank), row + 1 + ((n + 1) * rank));
    };
    pieces.push_back({records_[i], row[0], {part(0), part(1)}, part(2)});
  }
  return pieces;
}

}  // namespace ckavg
