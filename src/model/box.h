// Shapes, and rectangular parts of them.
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

/// The number of elements. Overflow is an error.
uint64_t volume(const Shape& shape);

/// "[2, 3]".
std::string to_string(const Shape& shape);

AxisOrder row_major(size_t rank);

/// The strides of `shape` when it is packed in the given order.
Shape packed_strides(const Shape& shape, const AxisOrder& order);

/// The start and the extent of what two boxes have in common along an axis.
std::pair<uint64_t, uint64_t> shared_span(const Box& a, const Box& b, size_t axis);

/// Whether they have an element in common.
bool overlap(const Box& a, const Box& b);

/// The boxes that hold `count` elements of `shape` from `start`, counted in row-major order. Each
/// is one run of those, and they follow each other. A matrix gives at most three: the rest of a
/// row, whole rows, and the start of a row.
std::vector<Box> boxes_of_run(const Shape& shape, uint64_t start, uint64_t count);

/// Elements that follow each other in row-major order.
struct ElementRun {
  uint64_t start;  ///< The index of the first, within the whole shape.
  uint64_t count;
};

/// The longest runs that make up a box of `shape`, in order. This is the reverse of `boxes_of_run`.
std::vector<ElementRun> runs_of_box(const Shape& shape, const Box& box);

/// Cuts a box into smaller ones that follow each other when it is packed in a given order.
class BoxCutter {
 public:
  struct Cut {
    Box box;
    uint64_t start;  ///< How many elements come before it.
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
