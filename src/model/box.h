// Tensor shapes, and boxes: rectangular regions within a shape.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace ckavg {

using Shape = std::vector<uint64_t>;

/// An order of the axes, outermost first. Row-major order is 0, 1, 2...
using AxisOrder = std::vector<size_t>;

struct Box {
  Shape origin;
  Shape extent;

  static Box whole(const Shape& shape) { return {Shape(shape.size()), shape}; }
  bool operator==(const Box&) const = default;
};

/// Returns the number of elements. Throws on overflow.
uint64_t volume(const Shape& shape);

/// Formats a shape as "[2, 3]".
std::string to_string(const Shape& shape);

AxisOrder row_major(size_t rank);

/// Returns the strides, in elements, of `shape` stored contiguously in the given axis order.
Shape packed_strides(const Shape& shape, const AxisOrder& order);

/// Returns the start and the extent of two boxes' intersection along `axis`.
std::pair<uint64_t, uint64_t> shared_span(const Box& a, const Box& b, size_t axis);

/// Returns whether two boxes have an element in common.
bool overlap(const Box& a, const Box& b);

/// Returns the boxes that cover `count` consecutive elements of `shape` from index `start`, in
/// row-major order. Each box is contiguous, and follows the previous one. A matrix needs at most
/// three: the rest of a row, whole rows, and the start of a row.
std::vector<Box> boxes_of_run(const Shape& shape, uint64_t start, uint64_t count);

/// Elements that follow each other in row-major order.
struct ElementRun {
  uint64_t start;  ///< The first element's index within the whole shape.
  uint64_t count;
};

/// Returns the longest runs that make up a box of `shape`, by ascending row-major position. The
/// inverse of `boxes_of_run`.
std::vector<ElementRun> runs_of_box(const Shape& shape, const Box& box);

/// Cuts a box into smaller boxes of at most `most_elements` each. If the box is stored without
/// gaps in the given axis order, then each smaller box is one range of that storage, and starts
/// where the previous one ends.
class BoxCutter {
 public:
  struct Cut {
    Box box;
    uint64_t start;  ///< How many elements of the box come before this cut.
  };

  BoxCutter(Box box, AxisOrder order, uint64_t most_elements);

  [[nodiscard]] uint64_t count() const { return count_; }
  [[nodiscard]] Cut cut(uint64_t index) const;

 private:
  Box box_;
  AxisOrder order_;
  Shape steps_;  // The extent of a cut along each axis.
  uint64_t count_ = 1;
};

}  // namespace ckavg
