#include "engine/evaluator.h"

namespace ckavg {

std::string_view Evaluator::evaluate(const Elements& chunk) {
  return std::visit([&](const auto& op) { return evaluate(op, chunk); }, chunk.value->op);
}

std::string_view Evaluator::evaluate(const Copy& copy, const Elements& chunk) {
  const std::span<char> bytes = reader_.read(*copy.from, chunk.box, chunk.order);
  return {bytes.data(), bytes.size()};
}

std::string_view Evaluator::evaluate(const Sum& sum, const Elements& chunk) {
  return summer_.compute({*chunk.value, sum, chunk.box, chunk.order});
}

std::string_view Evaluator::evaluate(const LowRank& /*low_rank*/, const Elements& chunk) {
  return merger_.compute(chunk);
}

// A merge that measuring has reduced to a weighted sum of plain tensors is evaluated as a Sum,
// whose kernels are faster.
std::string_view Evaluator::evaluate(const Merge& merge, const Elements& chunk) {
  if (!merge.measured || !merge.measured->as_sum) return merger_.compute(chunk);
  std::vector<ValuePtr> operands = merge.inputs;
  if (merge.base) operands.insert(operands.begin(), merge.base);
  Sum sum{.how = merge.measured->as_sum};
  for (const ValuePtr& operand : operands) {
    const auto* copy = std::get_if<Copy>(&operand->op);
    if (copy == nullptr) return merger_.compute(chunk);
    sum.from.push_back(copy->from);
  }
  return evaluate(sum, chunk);
}

std::string_view Evaluator::evaluate(const Join& join, const Elements& chunk) {
  const std::vector<Portion> portions = portions_of(join, chunk);
  if (portions.size() == 1) return evaluate(portions.front().elements);

  const uint64_t width = size_of(chunk.value->dtype);
  const Shape strides = packed_strides(chunk.box.extent, chunk.order);
  if (join_buffers_.size() == join_depth_) join_buffers_.emplace_back();
  const std::span<char> out = join_buffers_[join_depth_++].take(volume(chunk.box.extent) * width);
  for (const auto& [place, elements] : portions) {
    const std::string_view bytes = evaluate(elements);
    const uint64_t row_size = place.extent[chunk.order.back()];
    const BoxCutter rows(place, chunk.order, row_size);
    for (uint64_t i = 0; i < rows.count(); ++i) {
      const BoxCutter::Cut row = rows.cut(i);
      uint64_t offset = 0;
      for (const size_t axis : chunk.order) {
        offset += (row.box.origin[axis] - chunk.box.origin[axis]) * strides[axis];
      }
      bytes.copy(&out[offset * width], row_size * width, row.start * width);
    }
  }
  --join_depth_;
  return {out.data(), out.size()};
}

}  // namespace ckavg
