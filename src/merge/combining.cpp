#include "merge/combining.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/text.h"
#include "frameworks/spellings.h"

namespace ckavg::merging {
namespace {

// Returns the weighted sum as a Sum, or nullopt unless every operand is a plain tensor. A Sum's
// kernels are faster than a Merge's, and can work in float64.
std::optional<Sum> as_sum(const std::vector<ValuePtr>& operands, Arithmetic how) {
  Sum sum{.how = std::make_shared<Arithmetic>(std::move(how))};
  for (const ValuePtr& operand : operands) {
    const auto* copy = std::get_if<Copy>(&operand->op);
    if (copy == nullptr) return std::nullopt;
    sum.from.push_back(copy->from);
  }
  return sum;
}

ValuePtr weighted_sum(const std::string& name, const Shape& shape,
                      const std::vector<ValuePtr>& inputs, const Mixing& mixing) {
  Merge merge{.inputs = inputs, .mixing = mixing};
  std::vector<size_t> read;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (merge.reads(i)) read.push_back(i);
  }
  const double total = std::accumulate(mixing.weights.begin(), mixing.weights.end(), 0.0);
  const auto is_first = [&](size_t i) { return inputs[i] == inputs[read.front()]; };
  if (!read.empty() && std::ranges::all_of(read, is_first) && total == mixing.divisor())
    return inputs[read.front()];
  if (read.empty()) return Value::zeros(name, DType::float32, shape);
  if (std::optional<Sum> sum =
          as_sum(inputs, Arithmetic::weighted(mixing.weights, mixing.divisor() != 1)))
    return Value::sum_of(name, DType::float32, shape, std::move(*sum));
  return Value::merged(name, shape, std::move(merge));
}

// Returns the mean of the inputs that have the tensor. The result is not a change to the base, so
// `mixing.scale` does not apply.
ValuePtr mean_of_present(const std::string& name, const Shape& shape,
                         const std::vector<ValuePtr>& inputs, const Mixing& mixing) {
  std::vector<ValuePtr> present;
  Mixing own;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    present.push_back(inputs[i]);
    own.weights.push_back(mixing.weights[i]);
  }
  if (std::abs(std::accumulate(own.weights.begin(), own.weights.end(), 0.0)) < 1e-8)
    own.weights.assign(present.size(), 1);
  return weighted_sum(name, shape, present, own);
}

// If every change is a plain low-rank update of the base, their mean is one such update, which
// takes one pass and never subtracts the base.
std::optional<LowRank> as_one_update(const Merge& merge) {
  LowRank joined{.base = merge.base};
  for (size_t i = 0; i < merge.inputs.size(); ++i) {
    if (!merge.reads(i)) continue;
    const auto* own = std::get_if<LowRank>(&merge.inputs[i]->op);
    if (own == nullptr || own->base != merge.base || own->magnitudes != nullptr)
      return std::nullopt;
    joined.has_experts = own->has_experts;
    for (Update update : own->updates) {
      update.scale *= merge.mixing.scale * merge.mixing.weights[i] / merge.mixing.divisor();
      joined.updates.push_back(update);
    }
  }
  return joined;
}

ValuePtr merge_changes(const std::string& name, const Shape& shape, Merge merge) {
  const Mixing& mixing = merge.mixing;
  std::vector<size_t> read;
  std::vector<double> factors = {1};  // The base's factor, and then each input's.
  for (size_t i = 0; i < merge.inputs.size(); ++i) {
    if (merge.reads(i)) read.push_back(i);
    factors.push_back(merge.reads(i) ? mixing.scale * mixing.weights[i] / mixing.divisor() : 0);
    factors.front() -= factors.back();
  }
  if (read.empty() || mixing.scale == 0) return merge.base;
  if (merge.method != Method::mean) return Value::merged(name, shape, std::move(merge));
  if (read.size() == 1 && factors.front() == 0) return merge.inputs[read.front()];
  if (std::optional<LowRank> update = as_one_update(merge))
    return Value::updated(name, std::move(*update));
  // A Merge would round a float64 to float32.
  if (merge.base->dtype == DType::float64) {
    std::vector<ValuePtr> operands = merge.inputs;
    operands.insert(operands.begin(), merge.base);
    if (std::optional<Sum> sum = as_sum(operands, Arithmetic::multipliers(factors)))
      return Value::sum_of(name, DType::float64, shape, std::move(*sum));
  }
  return Value::merged(name, shape, std::move(merge));
}

// Every operand has at least the elements of `shape`.
ValuePtr combine_whole(const Operands& operands, const Shape& shape, const Rule& rule) {
  const auto& [name, base, inputs] = operands;
  if (!base) return mean_of_present(name, shape, inputs, rule.mixing);
  if (rule.method == Method::slerp) {
    const ValuePtr arc =
        inputs.front() == inputs.back()
            ? inputs.front()
            : Value::merged(name, shape,
                            {.method = Method::slerp, .inputs = inputs, .mixing = rule.mixing});
    return merge_changes(
        name, shape,
        {.base = base, .inputs = {arc}, .mixing = {.weights = {1}, .scale = rule.mixing.scale}});
  }
  if (rule.ignores_base) return weighted_sum(name, shape, inputs, rule.mixing);
  Merge merge{rule.method, base, inputs, rule.mixing};
  if (rule.method == Method::model_stock && inputs.size() == 1) merge.method = Method::mean;
  merge.key = (static_cast<uint64_t>(rule.seed) * 0x9e3779b97f4a7c15U) + checksum(Crc::crc32, name);
  return merge_changes(name, shape, std::move(merge));
}

// Like `combine_whole`, with the result in `dtype`. The engine does not inspect the values of a
// Copy, so a result that is just an input's tensor becomes a Sum of one term, which reports any
// NaN.
ValuePtr combine_into(DType dtype, const Operands& operands, const Shape& shape, const Rule& rule) {
  const ValuePtr value = combine_whole(operands, shape, rule);
  const std::optional<Sum> sum =
      value == operands.base ? std::nullopt : as_sum({value}, Arithmetic::uniform(1));
  return sum ? Value::sum_of(operands.name, dtype, value->shape, *sum)
             : Value::cast_to(dtype, value);
}

// Returns the operands' distinct sizes along the vocabulary's `axis`, and sets `largest` to the
// largest input's shape. Throws if the inputs' shapes differ in another way.
std::set<uint64_t> sizes_along(const Operands& operands, size_t axis, Shape& largest) {
  std::set<uint64_t> sizes;
  for (const ValuePtr& input : operands.inputs) {
    if (!input) continue;
    Shape shape = input->shape;
    if (!sizes.empty() && shape.size() == largest.size()) shape[axis] = largest[axis];
    if (!sizes.empty() &&
        (shape != largest || (input->shape != largest && !vocabulary_axis(operands.name)))) {
      fail(ErrorKind::mismatch,
           "{} is {} in one input, but {} in another. Were they trained for one task?",
           quote(operands.name), to_string(largest), to_string(input->shape));
    }
    sizes.insert(input->shape[axis]);
    largest = shape;
    largest[axis] = *sizes.rbegin();
  }
  if (operands.base && operands.base->shape[axis] < largest[axis])
    sizes.insert(operands.base->shape[axis]);
  return sizes;
}

}  // namespace

ValuePtr combine(const Operands& operands, const Rule& rule, DType dtype) {
  const ValuePtr& any =
      operands.base ? operands.base
                    : *std::ranges::find_if(operands.inputs,
                                            [](const ValuePtr& input) { return input != nullptr; });
  const auto is_alike = [&](const ValuePtr& input) { return !input || input->shape == any->shape; };
  if (std::ranges::all_of(operands.inputs, is_alike))
    return combine_into(dtype, operands, any->shape, rule);

  const size_t axis = vocabulary_axis(operands.name).value_or(0);
  const auto lacks_axis = [&](const ValuePtr& input) {
    return input && input->shape.size() <= axis;
  };
  if (std::ranges::any_of(operands.inputs, lacks_axis))
    fail(ErrorKind::mismatch, "the inputs give {} different shapes", quote(operands.name));
  Shape whole;
  Join join;
  for (uint64_t start = 0; const uint64_t end : sizes_along(operands, axis, whole)) {
    const auto if_long_enough = [&](const ValuePtr& value) {
      return value && value->shape[axis] >= end ? value : nullptr;
    };
    Operands band{operands.name, if_long_enough(operands.base)};
    for (const ValuePtr& input : operands.inputs)
      band.inputs.push_back(if_long_enough(input) ? input : band.base);
    Shape shape = whole;
    shape[axis] = end;
    Box box = Box::whole(shape);
    box.origin[axis] = start;
    box.extent[axis] = end - std::exchange(start, end);
    join.blocks.push_back({box, combine_into(dtype, band, shape, rule), box});
  }
  return Value::joined(operands.name, dtype, whole, std::move(join));
}

}  // namespace ckavg::merging
