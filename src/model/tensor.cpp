#include "model/tensor.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "codec/bytes.h"
#include "model/piece_table.h"

namespace ckavg {

Piece Piece::packed(RecordPtr record, Box box) {
  Shape strides = packed_strides(box.extent, row_major(box.extent.size()));
  return {std::move(record), 0, std::move(box), std::move(strides)};
}

std::optional<AxisOrder> Piece::packing() const {
  AxisOrder order = row_major(strides.size());
  if (volume(box.extent) == 0) return order;
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return strides[a] > strides[b]; });
  const Shape expected = packed_strides(box.extent, order);
  for (const size_t axis : order) {
    if (box.extent[axis] > 1 && strides[axis] != expected[axis]) return std::nullopt;
  }
  return order;
}

Tensor::Tensor(std::string_view name, DType dtype, Shape shape, std::vector<Piece> pieces)
    : dtype_(dtype), shape_(std::move(shape)), pieces_(std::move(pieces)) {
  limits::kRank.check(shape_.size());    // As in PyTorch. Bounds the recursion over axes.
  checked_multiply(volume(shape_), 16);  // So that the size in bytes cannot overflow in any dtype.
  for (const Piece& piece : pieces_) check_piece(name, piece);
  if (pieces_.size() > 1) index_pieces();
  check_tiling(name);
}

Tensor Tensor::with_computed_pieces(std::string_view name, DType dtype, const Shape& shape,
                                    PieceFinder find_pieces) {
  Tensor tensor(name, dtype, shape, find_pieces(Box::whole(shape)));
  if (tensor.pieces_.size() < 2) return tensor;
  tensor.pieces_ = std::vector{tensor.pieces_.front()};
  tensor.find_pieces_ = std::make_shared<const PieceFinder>(std::move(find_pieces));
  return tensor;
}

Tensor Tensor::with_compact_pieces(std::string_view name, DType dtype, Shape shape,
                                   std::vector<Piece> pieces) {
  Tensor tensor(name, dtype, std::move(shape), std::move(pieces));
  if (tensor.pieces_.size() < 2) return tensor;
  tensor.find_pieces_ = std::make_shared<const PieceFinder>(
      PieceTable(tensor.pieces_, tensor.shape_, tensor.cut_axis_));
  tensor.pieces_ = std::vector{tensor.pieces_.front()};
  return tensor;
}

Tensor Tensor::bytes_of(const RecordPtr& record) {
  const Shape shape = {record->size};
  return {record->name, DType::uint8, shape, {Piece::packed(record, Box::whole(shape))}};
}

void Tensor::check_piece(std::string_view name, const Piece& piece) const {
  const Box& box = piece.box;
  const size_t rank = shape_.size();
  if (box.origin.size() != rank || box.extent.size() != rank || piece.strides.size() != rank) {
    fail(ErrorKind::corrupt,
         "{} has {}, but its data is described with another number of dimensions", quote(name),
         count_of(rank, "dimension"));
  }
  if (volume(box.extent) == 0) return;
  uint64_t elements = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (checked_add(box.origin[axis], box.extent[axis]) > shape_[axis]) {
      fail(ErrorKind::corrupt, "{} has the shape {}, but a part of {} at {}", quote(name),
           to_string(shape_), to_string(box.extent), to_string(box.origin));
    }
    elements = checked_add(elements, checked_multiply(box.extent[axis] - 1, piece.strides[axis]));
  }
  const uint64_t needed = checked_add(piece.offset, checked_multiply(elements, size_of(dtype_)));
  if (needed > piece.record->size) {
    fail(ErrorKind::corrupt, "{} needs {} of record {}, which has {}", quote(name),
         count_of(needed, "byte"), quote(piece.record->name), piece.record->size);
  }
}

// Sorts the pieces along the axis that is cut most finely, so that finding a box's pieces is a
// binary search.
void Tensor::index_pieces() {
  if (shape_.empty()) return;
  Shape longest(shape_.size(), 1);
  for (const Piece& piece : pieces_) {
    std::ranges::transform(longest, piece.box.extent, longest.begin(), std::ranges::max);
  }
  cut_axis_ = std::ranges::max(row_major(shape_.size()), {}, [&](size_t axis) {
    return static_cast<double>(shape_[axis]) / static_cast<double>(longest[axis]);
  });
  longest_piece_ = longest[cut_axis_];
  std::ranges::stable_sort(pieces_, {},
                           [&](const Piece& piece) { return piece.box.origin[cut_axis_]; });
}

void Tensor::check_tiling(std::string_view name) const {
  Allowance comparisons(limits::kPartComparisons);
  for (const Piece& piece : pieces_) comparisons.spend(pieces_near(piece.box).size());
  uint64_t covered = 0;
  for (const Piece& piece : pieces_) {
    covered = checked_add(covered, volume(piece.box.extent));
    for (const Piece& other : pieces_near(piece.box)) {
      if (&other >= &piece) break;
      if (overlap(piece.box, other.box)) {
        fail(ErrorKind::corrupt, "the parts of {} at {} and at {} overlap", quote(name),
             to_string(other.box.origin), to_string(piece.box.origin));
      }
    }
  }
  if (covered != volume(shape_)) {
    fail(ErrorKind::corrupt, "{} has {}, but its parts hold {}. Did every rank finish saving?",
         quote(name), count_of(volume(shape_), "element"), covered);
  }
}

// Computed pieces come in the same order as stored ones, because the ring's state holds a digest of
// the pieces in that order.
Pieces Tensor::pieces() const {
  if (!find_pieces_) return Pieces(std::span(pieces_));
  std::vector<Piece> all = (*find_pieces_)(Box::whole(shape_));
  std::ranges::stable_sort(all, {},
                           [&](const Piece& piece) { return piece.box.origin[cut_axis_]; });
  return Pieces(std::move(all));
}

Pieces Tensor::pieces_near(const Box& box) const {
  if (find_pieces_) return Pieces((*find_pieces_)(box));
  if (longest_piece_ == 0) return Pieces(std::span(pieces_));
  const uint64_t start = box.origin[cut_axis_];
  const auto origin = [&](const Piece& piece) { return piece.box.origin[cut_axis_]; };
  return Pieces(std::span(
      std::ranges::lower_bound(pieces_, start - std::min(start, longest_piece_ - 1), {}, origin),
      std::ranges::lower_bound(pieces_, start + box.extent[cut_axis_], {}, origin)));
}

std::string Tensor::identity() const {
  std::string key = {static_cast<char>(dtype_), conjugated ? 'c' : '-', negated ? 'n' : '-',
                     static_cast<char>(shape_.size())};
  put<uint32_t>(key, pieces_.size());
  for (const uint64_t size : shape_) put<uint64_t>(key, size);
  for (const Piece& piece : pieces_) {
    put<uintptr_t>(key, reinterpret_cast<uintptr_t>(piece.record.get()));
    put<uint64_t>(key, piece.offset);
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      put<uint64_t>(key, piece.box.extent[axis] > 1 ? piece.strides[axis] : 0);
    }
  }
  return key;
}

}  // namespace ckavg
