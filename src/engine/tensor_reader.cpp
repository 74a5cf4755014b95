#include "engine/tensor_reader.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "engine/convert.h"

namespace ckavg {
namespace {

struct ReadLimits {
  uint64_t widest_gap;  // Reading through a gap this wide costs about as much as another read.
  uint64_t largest_span;
};

constexpr ReadLimits kFast = {.widest_gap = 4096, .largest_span = uint64_t{256} << 10U};
constexpr ReadLimits kSlow = {.widest_gap = uint64_t{1} << 20U, .largest_span = kLargestRead};

template <size_t kRun>
void copy_runs(const char* in, uint64_t in_stride, char* out, uint64_t out_stride, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    std::memcpy(out + (i * out_stride), in + (i * in_stride), kRun);
  }
}

}  // namespace

void add_spans(const Tensor& tensor, const Box& box, std::vector<Span>& spans) {
  const uint64_t size = size_of(tensor.dtype());
  for (const Piece& near : tensor.pieces_near(box)) {
    if (!overlap(box, near.box)) continue;
    const Piece& piece = tensor.located(near);
    Span span{piece.record->source.get(), piece.record->offset + piece.offset, size};
    uint64_t wanted = size;
    for (size_t axis = 0; axis < box.extent.size(); ++axis) {
      const auto [start, extent] = shared_span(box, piece.box, axis);
      span.offset += (start - piece.box.origin[axis]) * piece.strides[axis] * size;
      span.size += (extent - 1) * piece.strides[axis] * size;
      wanted *= extent;
    }
    // A chunk of a transposed tensor is spread over the whole tensor, which may be too large to
    // read ahead.
    if (span.size <= std::max(2 * wanted, kLargestRead)) spans.push_back(span);
  }
}

void add_spans(const Elements& chunk, bool is_first, std::vector<Span>& spans) {
  for_each_read(chunk, [&](const Read& read) {
    if (is_first || !read.is_shared) add_spans(read.tensor, read.box, spans);
  });
}

RecordPart find_packed(const Tensor& tensor, const Box& box, const AxisOrder& order) {
  if (tensor.negated || tensor.conjugated) return {};
  const uint64_t width = size_of(tensor.dtype());
  for (const Piece& near : tensor.pieces_near(box)) {
    if (!overlap(box, near.box)) continue;
    const Piece& piece = tensor.located(near);
    RecordPart part{piece.record.get(), piece.offset, width};
    for (const size_t axis : std::views::reverse(order)) {
      const auto [start, extent] = shared_span(box, piece.box, axis);
      const uint64_t stride = piece.strides[axis] * width;
      if (extent != box.extent[axis] || (extent > 1 && stride != part.size)) return {};
      part.offset += (start - piece.box.origin[axis]) * stride;
      part.size *= extent;
    }
    return part;
  }
  return {};
}

std::span<char> TensorReader::read(const Tensor& tensor, const Box& box, const AxisOrder& order,
                                   Buffer& buffer) {
  const uint64_t size = size_of(tensor.dtype());
  const std::span<char> out = buffer.take(volume(box.extent) * size);
  for (const Piece& near : tensor.pieces_near(box)) {
    if (!overlap(box, near.box)) continue;
    const Piece& piece = tensor.located(near);
    uint64_t from = piece.offset;
    char* to = out.data();
    uint64_t to_stride = out.size();
    axes_.clear();
    for (const size_t axis : order) {
      const auto [start, extent] = shared_span(box, piece.box, axis);
      to_stride /= box.extent[axis];
      from += (start - piece.box.origin[axis]) * piece.strides[axis] * size;
      to += (start - box.origin[axis]) * to_stride;
      if (extent > 1) axes_.push_back({extent, piece.strides[axis] * size, to_stride});
    }
    // Inner axes that are packed on both sides make one run of bytes. Usually all axes are packed.
    uint64_t run = size;
    while (!axes_.empty() && axes_.back().from_stride == run && axes_.back().to_stride == run) {
      run *= axes_.back().extent;
      axes_.pop_back();
    }
    std::ranges::sort(axes_, std::greater(), &Axis::from_stride);
    read_strided(*piece.record, from, axes_, run, to);
  }

  const DType component = component_of(tensor.dtype());
  const size_t components = out.size() / size_of(component);
  if (tensor.negated) negate(component, out.data(), components, 1);
  if (tensor.conjugated && component != tensor.dtype()) {
    negate(component, out.data(), components, 2);
  }
  return out;
}

std::span<char> TensorReader::read(const Record& record, uint64_t offset, uint64_t size) {
  const std::span<char> out = packed_.take(size);
  read_directly(record, offset, out);
  return out;
}

void TensorReader::read_directly(const Record& record, uint64_t offset, std::span<char> out) {
  record.source->read(record.offset + offset, out);
  if (verifier_ != nullptr) verifier_->saw(record, offset, {out.data(), out.size()});
}

// `axes` are sorted by their stride in the record, widest first.
void TensorReader::read_strided(const Record& record, uint64_t offset, std::span<const Axis> axes,
                                uint64_t run, char* out) {
  if (axes.empty()) {
    read_directly(record, offset, {out, run});
    return;
  }
  const Axis outer = axes.front();
  uint64_t inner_span = run;
  for (const Axis& axis : axes.subspan(1)) inner_span += (axis.extent - 1) * axis.from_stride;

  // These reads are too many and too scattered to be worth the verifier's bookkeeping.
  const auto read_step = [&](uint64_t step, std::span<char> to) {
    record.source->read(record.offset + offset + (step * outer.from_stride), to);
  };
  const auto [widest_gap, largest_span] = record.source->is_slow() ? kSlow : kFast;
  const bool reads_across = outer.from_stride <= inner_span + widest_gap;
  if (inner_span > largest_span || (!reads_across && axes.size() == 1)) {
    for (uint64_t i = 0; i < outer.extent; ++i) {
      char* to = out + (i * outer.to_stride);
      if (axes.size() == 1) {
        read_step(i, {to, run});
      } else {
        read_strided(record, offset + (i * outer.from_stride), axes.subspan(1), run, to);
      }
    }
    return;
  }
  // Several steps of the outer axis make a tile, which fits the cache while it is rearranged. Rows
  // that are read separately are padded, so that the rows do not all map to the same cache set.
  constexpr uint64_t kCacheLine = 64;
  const uint64_t row = reads_across ? outer.from_stride : inner_span + kCacheLine;
  const uint64_t steps = 1 + ((largest_span - inner_span) / std::max<uint64_t>(row, 1));
  std::vector<Axis> tile;
  for (uint64_t first = 0; first < outer.extent; first += steps) {
    const uint64_t count = std::min(steps, outer.extent - first);
    const std::span<char> rows = scattered_.take(((count - 1) * row) + inner_span);
    if (reads_across) read_step(first, rows);
    for (uint64_t i = 0; !reads_across && i < count; ++i) {
      read_step(first + i, rows.subspan(i * row, inner_span));
    }
    tile.assign(axes.begin(), axes.end());
    tile.front() = {count, row, outer.to_stride};
    std::ranges::sort(tile, std::greater(), &Axis::to_stride);
    scatter(rows.data(), tile, run, out + (first * outer.to_stride));
  }
}

void TensorReader::scatter(const char* in, std::span<const Axis> axes, uint64_t run, char* out) {
  const auto [extent, in_stride, out_stride] = axes.front();
  if (axes.size() == 1 && run == 4) {
    copy_runs<4>(in, in_stride, out, out_stride, extent);
  } else if (axes.size() == 1 && run == 2) {
    copy_runs<2>(in, in_stride, out, out_stride, extent);
  } else {
    for (uint64_t i = 0; i < extent; ++i, in += in_stride, out += out_stride) {
      if (axes.size() == 1) {
        std::memcpy(out, in, run);
      } else {
        scatter(in, axes.subspan(1), run, out);
      }
    }
  }
}

}  // namespace ckavg
