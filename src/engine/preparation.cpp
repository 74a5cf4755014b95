#include "engine/preparation.h"

#include <algorithm>
#include <utility>

#include "engine/tensor_reader.h"

namespace ckavg {
namespace {

bool is_transposed(const Read& read) {
  if (read.is_shared) return false;
  const Shape& extent = read.box.extent;
  const auto outer = std::ranges::find_if(read.order, [&](size_t i) { return extent[i] > 1; });
  if (outer == read.order.end()) return false;
  return std::ranges::any_of(read.tensor.pieces_near(read.box), [&](const Piece& near) {
    if (!overlap(near.box, read.box)) return false;
    const Shape& strides = read.tensor.located(near).strides;
    return std::ranges::any_of(read.order, [&](size_t axis) {
      return extent[axis] > 1 && strides[axis] > strides[*outer];
    });
  });
}

}  // namespace

bool has_transposed_source(const Elements& elements) {
  bool is_any = false;
  for_each_read(elements, [&](const Read& read) { is_any = is_any || is_transposed(read); });
  return is_any;
}

void cache_transposed_sources(const Elements& elements, DownloadCache& cache) {
  for_each_read(elements, [&](const Read& read) {
    if (!is_transposed(read)) return;
    for (const Piece& near : read.tensor.pieces_near(read.box)) {
      if (!overlap(near.box, read.box)) continue;
      const Record& record = *read.tensor.located(near).record;
      record.source->expect_rereads(record.offset, record.size, cache);
    }
  });
}

void open_lazy_inputs(std::span<const OutputFile* const> files) {
  std::vector<std::vector<std::pair<const Tensor*, Box>>> unopened;  // By input.
  for (const OutputFile* file : files) {
    for (const Range& range : file->ranges) {
      const auto* elements = std::get_if<Elements>(&range.content);
      if (elements == nullptr) continue;
      for_each_read(*elements, [&](const Read& read) {
        if (!read.tensor.locate) return;
        unopened.resize(std::max(unopened.size(), read.term + 1));
        unopened[read.term].emplace_back(&read.tensor, read.box);
      });
    }
  }
  // Finding the spans opens the files. Each thread takes another input.
  for_each_waiting(unopened.size(), [&](size_t input) {
    std::vector<Span> ignored;
    for (const auto& [tensor, box] : unopened[input]) {
      ignored.clear();
      add_spans(*tensor, box, ignored);
    }
  });
}

}  // namespace ckavg
