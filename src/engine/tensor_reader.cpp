#include "engine/tensor_reader.h"

#include <algorithm>
#include <cstring>

#include "engine/convert.h"

namespace ckavg {
namespace {

// Reading past a gap this wide costs about as much as another system call.
constexpr uint64_t kWidestGap = 4096;
constexpr uint64_t kLargestSpan = uint64_t{256} << 10U;

template <size_t kRun>
void copy_runs(const char* in, uint64_t in_stride, char* out, uint64_t out_stride, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    std::memcpy(out + (i * out_stride), in + (i * in_stride), kRun);
  }
}

}  // namespace

std::span<char> TensorReader::read(const Tensor& tensor, const Box& box, const AxisOrder& order,
                                   Buffer& buffer) {
  const uint64_t size = size_of(tensor.dtype());
  const std::span<char> out = buffer.take(volume(box.extent) * size);
  for (const Piece& piece : tensor.pieces_near(box)) {
    if (!overlap(box, piece.box)) continue;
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
    // Inner axes that are packed on both sides make one run of bytes. Usually that is all of them.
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

  if (inner_span > kLargestSpan || outer.from_stride > inner_span + kWidestGap) {
    for (uint64_t i = 0; i < outer.extent; ++i) {
      const uint64_t from = offset + (i * outer.from_stride);
      if (axes.size() == 1) {
        // These are too many and too scattered to be worth the verifier's bookkeeping.
        record.source->read(record.offset + from, {out + (i * outer.to_stride), run});
      } else {
        read_strided(record, from, axes.subspan(1), run, out + (i * outer.to_stride));
      }
    }
    return;
  }
  // The gaps are narrow, so read across them, as many steps of the outer axis at a time as fit.
  const uint64_t steps =
      1 + ((kLargestSpan - inner_span) / std::max<uint64_t>(outer.from_stride, 1));
  std::vector<Axis> batch(axes.begin(), axes.end());
  for (uint64_t i = 0; i < outer.extent; i += steps) {
    batch.front().extent = std::min(steps, outer.extent - i);
    const std::span<char> span =
        scattered_.take(((batch.front().extent - 1) * outer.from_stride) + inner_span);
    record.source->read(record.offset + offset + (i * outer.from_stride), span);
    scatter(span.data(), batch, run, out + (i * outer.to_stride));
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
