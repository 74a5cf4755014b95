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

/// Where one box of a tensor is stored.
struct Piece {
  RecordPtr record;
  uint64_t offset = 0;  ///< In bytes, within the record.
  Box box;
  Shape strides;  ///< In elements.

  /// A box that fills `record` in row-major order.
  static Piece packed(RecordPtr record, Box box);

  /// The order in which the box is packed with no gap or repeat, if it is.
  [[nodiscard]] std::optional<AxisOrder> packing() const;
};

/// Says where a tensor's elements are, and holds none of them.
class Tensor {
 public:
  /// Checks that the pieces lie within their records and make up the shape exactly. `name` is for
  /// the errors.
  Tensor(std::string_view name, DType dtype, Shape shape, std::vector<Piece> pieces);

  /// A record as a flat tensor of bytes.
  static Tensor bytes_of(const RecordPtr& record);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] uint64_t bytes() const { return volume(shape_) * size_of(dtype_); }
  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }

  /// A run of the pieces that includes all those that meet `box`.
  [[nodiscard]] std::span<const Piece> pieces_near(const Box& box) const;

  /// Equal for two tensors just when they are the same view of the same bytes, that is, tied.
  [[nodiscard]] std::string identity() const;

  /// For a format in which finding a piece's bytes costs reads that may never be needed. If this
  /// is set, the pieces only have their boxes right, and this gives the real one for each.
  std::function<const Piece&(const Piece&)> locate;

  /// What to read for one of the pieces.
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
  uint64_t longest_piece_ = 0;  // Along that axis.
};

}  // namespace ckavg
