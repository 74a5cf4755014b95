#pragma once

#include <functional>
#include <memory>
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

/// Some of a tensor's pieces. Must not outlive the tensor.
class Pieces {
 public:
  explicit Pieces(std::span<const Piece> stored) : pieces_(stored) {}
  explicit Pieces(std::vector<Piece> computed)
      : owned_(std::make_shared<const std::vector<Piece>>(std::move(computed))), pieces_(*owned_) {}

  [[nodiscard]] auto begin() const { return pieces_.begin(); }
  [[nodiscard]] auto end() const { return pieces_.end(); }
  [[nodiscard]] size_t size() const { return pieces_.size(); }

 private:
  std::shared_ptr<const std::vector<Piece>> owned_;
  std::span<const Piece> pieces_;
};

/// A tensor's dtype, shape and location in storage. Holds none of the elements.
class Tensor {
 public:
  /// Throws unless the pieces lie within their records and tile the shape exactly. `name` is used
  /// in errors.
  Tensor(std::string_view name, DType dtype, Shape shape, std::vector<Piece> pieces);

  /// Computes every piece that overlaps a box, and perhaps others.
  using PieceFinder = std::function<std::vector<Piece>(const Box&)>;

  /// Returns a tensor that computes its pieces when they are needed, and does not store them. A
  /// tensor that is split among a thousand ranks then takes no more memory than any other. The
  /// pieces are checked once, as by the constructor.
  static Tensor with_computed_pieces(std::string_view name, DType dtype, const Shape& shape,
                                     PieceFinder find_pieces);

  /// Like the constructor, for a tensor that may have thousands of pieces: they take less memory,
  /// and a little longer to look up. No other tensor may share a piece with this one.
  static Tensor with_compact_pieces(std::string_view name, DType dtype, Shape shape,
                                    std::vector<Piece> pieces);

  /// Returns a view of `record` as a flat tensor of bytes.
  static Tensor bytes_of(const RecordPtr& record);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] uint64_t bytes() const { return volume(shape_) * size_of(dtype_); }
  [[nodiscard]] Pieces pieces() const;

  /// A tensor with no elements may have no pieces.
  [[nodiscard]] bool has_pieces() const { return !pieces_.empty(); }
  [[nodiscard]] const Piece& first_piece() const { return pieces_.front(); }

  /// Whether the elements are compressed, and so are cheap to read only front to back.
  [[nodiscard]] bool is_sequential() const {
    return !pieces_.empty() && pieces_.front().record->source->is_sequential();
  }

  /// Returns every piece that overlaps `box`, and perhaps others.
  [[nodiscard]] Pieces pieces_near(const Box& box) const;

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
  // Sorted by where they start along `cut_axis_`. If `find_pieces_` is set, only the first piece,
  // which is enough to tell the tensor from any other.
  std::vector<Piece> pieces_;
  std::shared_ptr<const PieceFinder> find_pieces_;
  size_t cut_axis_ = 0;
  uint64_t longest_piece_ = 0;  // The largest extent of a piece along `cut_axis_`.
};

}  // namespace ckavg
