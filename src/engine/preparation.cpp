#include "engine/preparation.h"

#include <algorithm>
#include <utility>

#include "engine/tensor_reader.h"

namespace ckavg {

bool has_transposed_source(const Elements& elements) {
  const Shape& extent = elements.box.extent;
  const auto outer = std::ranges::find_if(elements.order, [&](size_t i) { return extent[i] > 1; });
  if (outer == elements.order.end()) return false;
  return std::ranges::any_of(elements.value->sources, [&](const Tensor* source) {
    return std::ranges::any_of(source->pieces_near(elements.box), [&](const Piece& near) {
      if (!overlap(near.box, elements.box)) return false;
      const Shape& strides = source->located(near).strides;
      return std::ranges::any_of(elements.order, [&](size_t axis) {
        return extent[axis] > 1 && strides[axis] > strides[*outer];
      });
    });
  });
}

void complete(Layout& layout) {
  std::vector<Elements> lazy;
  for (OutputFile& file : layout.files) {
    if (file.lay_out_in_full) {
      OutputFile full = std::exchange(file.lay_out_in_full, nullptr)();
      file.ranges = std::move(full.ranges);
      file.frame_range = std::move(full.frame_range);
    }
    for (const Range& range : file.ranges) {
      const auto* elements = std::get_if<Elements>(&range.content);
      if (elements == nullptr) continue;
      for_each_leaf(*elements, [&](const Elements& leaf) {
        if (leaf.value->sources.back()->locate) lazy.push_back(leaf);
      });
    }
  }
  // Finding the spans opens the files. Each thread takes another input.
  for_each_waiting(lazy.empty() ? 0 : lazy.front().value->sources.size(), [&](size_t input) {
    std::vector<Span> ignored;
    for (const Elements& elements : lazy) {
      ignored.clear();
      const std::vector<const Tensor*>& sources = elements.value->sources;
      if (input < sources.size()) add_spans(*sources[input], elements.box, ignored);
    }
  });
}

}  // namespace ckavg
