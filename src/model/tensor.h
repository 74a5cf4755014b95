#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/box.h"
#include "model/dtype.h"
#include "store/record.h"

namespace ckavg {

/// Where one box (a rectangular region) of a tensor is stored.
struct Piece {
  RecordPtr record;     ///< The byte range of a file that holds the elements.
  uint64_t offset = 0;  ///< In bytes, within the record.
  Box box;
  Shape strides;  ///< In elements.

  /// Returns a piece whose box fills `record` in row-major order.
  static Piece packed(RecordPtr record, Box box);

  /// Returns the axis order in which the box is stored contiguously, or nothing if the strides
  /// leave gaps or repeat elements.
  [[nodiscard]] std::optional<AxisOrder> packing() const;
};

/// A tensor's dtype, shape and location in storage. Holds none of the elements.
class Tensor {
 public:
  /// Throws unless the pieces lie within their records and tile the shape exactly. `name` is used
  /// in errors.
  Tensor(std::string_view name, DType dtype, Shape shape, std::vector<Piece> pieces);

  /// Returns a view of `record` as a flat tensor of bytes.
  static Tensor bytes_of(const RecordPtr& record);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] uint64_t bytes() const { return volume(shape_) * size_of(dtype_); }
  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }

  /// Whether the elements are compressed, and so are cheap to read only front to back.
  [[nodiscard]] bool is_sequential() const {
    return !pieces_.empty() && pieces_.front().record->source->is_sequential();
  }

  /// Returns a span of the pieces that includes every piece that overlaps `box`, and perhaps
  /// others.
  [[nodiscard]] std::span<const Piece> pieces_near(const Box& box) const;

  /// Returns a key that is equal for two tensors exactly when they are tied: the same view of the
  /// same bytes.
  [[nodiscard]] std::string identity() const;

  /// For a format in which finding a piece's bytes costs reads that may never be needed. If set,
  /// `pieces()` are placeholders with only their boxes right, and this callback returns the real
  /// piece for a placeholder.
  std::function<const Piece&(const Piece&)> locate;

  /// Returns the piece to read for one of `pieces()`, calling `locate` if that is set.
  [[nodiscard]] const Piece& located(const Piece& piece) const {
    return locate ? locate(piece) : piece;
  }
  const Piece& located(Piece&& piece) const = delete;

  /// PyTorch stores these views lazily: the bytes are the values before the operation.
  bool conjugated = false;
  bool negated = false;

 private:
  void check_piece(std::string_view name, const Piece& piece) const;
  void index_pieces();
  void check_tiling(std::string_view name) const;

  DType dtype_;
  Shape shape_;
  std::vector<Piece> pieces_;  // Sorted by where they start along `cut_axis_`.
  size_t cut_axis_ = 0;
  uint64_t longest_piece_ = 0;  // The largest extent of a piece along `cut_axis_`.
};

}  // namespace ckavg
