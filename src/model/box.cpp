#include "model/box.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

}  // namespace

uint64_t volume(const Shape& shape) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, checked_multiply);
}

std::string to_string(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const uint64_t size : shape) sizes.push_back(std::to_string(size));
  return fmt::format("[{}]", join(sizes, ", "));
}

AxisOrder row_major(size_t rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Shape packed_strides(const Shape& shape, const AxisOrder& order) {
  Shape strides(shape.size());
  uint64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride = checked_multiply(stride, std::max<uint64_t>(shape[order[i]], 1));
  }
  return strides;
}

std::pair<uint64_t, uint64_t> shared_span(const Box& a, const Box& b, size_t axis) {
  const uint64_t start = std::max(a.origin[axis], b.origin[axis]);
  const uint64_t end = std::min(a.origin[axis] + a.extent[axis], b.origin[axis] + b.extent[axis]);
  return {start, end - std::min(start, end)};
}

bool overlap(const Box& a, const Box& b) {
  for (size_t axis = 0; axis < a.origin.size(); ++axis) {
    if (shared_span(a, b, axis).second == 0) return false;
  }
  return true;
}

std::vector<Box> boxes_of_run(const Shape& shape, uint64_t start, uint64_t count) {
  if (shape.empty()) return std::vector<Box>(count);
  const Shape strides = packed_strides(shape, row_major(shape.size()));
  std::vector<Box> boxes;
  while (count > 0) {
    // Find the outermost axis along which at least one whole slice starts here and fits.
    size_t axis = 0;
    while (start % strides[axis] != 0 || strides[axis] > count) ++axis;
    Box box = Box::whole(shape);
    for (size_t outer = 0; outer <= axis; ++outer) {
      box.origin[outer] = start / strides[outer] % shape[outer];
      box.extent[outer] = 1;
    }
    box.extent[axis] = std::min(count / strides[axis], shape[axis] - box.origin[axis]);
    start += volume(box.extent);
    count -= volume(box.extent);
    boxes.push_back(std::move(box));
  }
  return boxes;
}

std::vector<ElementRun> runs_of_box(const Shape& shape, const Box& box) {
  std::vector<ElementRun> runs = {{0, 1}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<ElementRun> longer;
    for (const auto [start, count] : runs) {
      if (box.extent[axis] == shape[axis]) {
        longer.push_back({start * shape[axis], count * shape[axis]});
        continue;
      }
      for (uint64_t i = start; i < start + count; ++i)
        longer.push_back({(i * shape[axis]) + box.origin[axis], box.extent[axis]});
    }
    runs = std::move(longer);
  }
  return runs;
}

BoxCutter::BoxCutter(Box box, AxisOrder order, uint64_t most_elements)
    : box_(std::move(box)), order_(std::move(order)), steps_(order_.size(), 1) {
  if (volume(box_.extent) == 0) {
    count_ = 0;
    return;
  }
  // Inner axes are taken whole while they fit. The next axis is cut evenly, and the outer axes are
  // taken one index at a time.
  uint64_t room = std::max<uint64_t>(most_elements, 1);
  for (size_t i = order_.size(); i-- > 0;) {
    const uint64_t extent = box_.extent[order_[i]];
    const uint64_t step = divide_up(extent, divide_up(extent, room));
    steps_[order_[i]] = step;
    count_ *= divide_up(extent, step);
    room = std::max<uint64_t>(room / extent, 1);
  }
}

BoxCutter::Cut BoxCutter::cut(uint64_t index) const {
  Cut cut{box_, 0};
  uint64_t stride = 1;
  for (size_t i = order_.size(); i-- > 0;) {
    const size_t axis = order_[i];
    const uint64_t extent = box_.extent[axis];
    const uint64_t cuts = divide_up(extent, steps_[axis]);
    const uint64_t start = index % cuts * steps_[axis];
    cut.box.origin[axis] += start;
    cut.box.extent[axis] = std::min(steps_[axis], extent - start);
    cut.start += start * stride;
    stride *= extent;
    index /= cuts;
  }
  return cut;
}

}  // namespace ckavg
