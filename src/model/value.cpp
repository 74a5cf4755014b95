#include "model/value.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"

namespace ckavg {
namespace {

void add_same_shaped(const Join::Block& block, const Elements& wanted,
                     std::vector<Portion>& portions) {
  Portion portion{block.place, {block.value, block.box, wanted.order}};
  for (size_t axis = 0; axis < block.place.extent.size(); ++axis) {
    const auto [start, extent] = shared_span(wanted.box, block.place, axis);
    portion.elements.box.origin[axis] += start - block.place.origin[axis];
    portion.place.origin[axis] = start;
    portion.place.extent[axis] = portion.elements.box.extent[axis] = extent;
  }
  portions.push_back(std::move(portion));
}

void add_flattened(const Join::Block& block, const Box& wanted, std::vector<Portion>& portions) {
  auto [start, count] = shared_span(wanted, block.place, 0);
  for (Box& box : boxes_of_run(block.box.extent, start - block.place.origin[0], count)) {
    std::ranges::transform(box.origin, block.box.origin, box.origin.begin(), std::plus());
    const uint64_t size = volume(box.extent);
    portions.push_back({{{start}, {size}}, {block.value, box, row_major(box.extent.size())}});
    start += size;
  }
}

using Visit = std::function<void(const Read&)>;

// The operands of a LowRank and of a Merge are always read in row-major order.
void visit_operand(const ValuePtr& operand, const Box& box, const Visit& visit) {
  for_each_read({operand, box, row_major(box.extent.size())}, visit);
}

void visit_reads(const LowRank& low_rank, const Box& box, const Visit& visit) {
  visit_operand(low_rank.base, box, visit);
  const auto visit_whole = [&](const Tensor& tensor) {
    visit({tensor, Box::whole(tensor.shape()), row_major(tensor.shape().size()), 0, true});
  };
  for (const Update& update : low_rank.updates) {
    visit_whole(*update.left.from);
    visit_whole(*update.right.from);
  }
  if (low_rank.magnitudes != nullptr) visit_whole(*low_rank.magnitudes);
}

void visit_reads(const Merge& merge, const Box& box, const Visit& visit) {
  if (merge.base) visit_operand(merge.base, box, visit);
  for (size_t i = 0; i < merge.inputs.size(); ++i) {
    if (merge.reads(i)) visit_operand(merge.inputs[i], box, visit);
  }
}

}  // namespace

bool Merge::reads(size_t i) const {
  const bool is_all_dropped = is_sparse(method) && mixing.densities[i] == 0;
  return inputs[i] != base && mixing.weights[i] != 0 && !is_all_dropped;
}

ValuePtr Value::copy_of(std::string name, const Tensor& tensor) {
  return std::make_shared<Value>(
      Value{std::move(name), tensor.dtype(), tensor.shape(), Copy{&tensor}});
}

ValuePtr Value::sum_of(std::string name, DType dtype, Shape shape, Sum sum) {
  return std::make_shared<Value>(Value{std::move(name), dtype, std::move(shape), std::move(sum)});
}

ValuePtr Value::joined(std::string name, DType dtype, Shape shape, Join join) {
  return std::make_shared<Value>(Value{std::move(name), dtype, std::move(shape), std::move(join)});
}

ValuePtr Value::updated(std::string name, LowRank low_rank) {
  if (low_rank.magnitudes != nullptr) low_rank.measured = std::make_shared<Measurement>();
  Shape shape = low_rank.base->shape;
  return std::make_shared<Value>(
      Value{std::move(name), DType::float32, std::move(shape), std::move(low_rank)});
}

ValuePtr Value::merged(std::string name, Shape shape, Merge merge) {
  const Method method = merge.method;
  if (method == Method::slerp || method == Method::model_stock || method == Method::ties ||
      (drops_at_random(method) && merge.mixing.rescale)) {
    merge.measured = std::make_shared<Measurement>();
  }
  return std::make_shared<Value>(
      Value{std::move(name), DType::float32, std::move(shape), std::move(merge)});
}

ValuePtr Value::zeros(std::string name, DType dtype, Shape shape) {
  return sum_of(std::move(name), dtype, std::move(shape),
                {{}, std::make_shared<Arithmetic>(Arithmetic::multipliers({}))});
}

ValuePtr Value::cast_to(DType dtype, const ValuePtr& value) {
  if (value->dtype == dtype) return value;
  Value cast = *value;
  cast.dtype = dtype;
  cast.op = std::visit(
      Overloaded{[](const Copy& copy) -> Op {
                   return Sum{{copy.from}, std::make_shared<Arithmetic>(Arithmetic::uniform(1))};
                 },
                 [](const Sum& sum) -> Op { return sum; },
                 [](const LowRank& low_rank) -> Op { return low_rank; },
                 [](const Merge& merge) -> Op { return merge; },
                 [&](Join join) -> Op {
                   for (Join::Block& block : join.blocks) block.value = cast_to(dtype, block.value);
                   return join;
                 }},
      value->op);
  return std::make_shared<Value>(std::move(cast));
}

Elements Elements::whole(const ValuePtr& value) {
  return {value, Box::whole(value->shape), row_major(value->shape.size())};
}

std::vector<Portion> portions_of(const Join& join, const Elements& wanted) {
  std::vector<Portion> portions;
  if (wanted.box.extent.size() != 1) {
    for (const Join::Block& block : join.blocks) {
      if (overlap(block.place, wanted.box)) add_same_shaped(block, wanted, portions);
    }
    return portions;
  }
  // A flat vector may hold thousands of tensors, so the first overlapping block is found by binary
  // search.
  const auto end_of = [](const Box& box) { return box.origin[0] + box.extent[0]; };
  auto block = std::ranges::partition_point(join.blocks, [&](const Join::Block& one) {
    return end_of(one.place) <= wanted.box.origin[0];
  });
  for (; block != join.blocks.end() && block->place.origin[0] < end_of(wanted.box); ++block) {
    add_flattened(*block, wanted.box, portions);
  }
  return portions;
}

void for_each_read(const Elements& elements, const std::function<void(const Read&)>& visit) {
  std::visit(
      Overloaded{[&](const Copy& copy) { visit({*copy.from, elements.box, elements.order, 0}); },
                 [&](const Sum& sum) {
                   for (size_t term = 0; term < sum.from.size(); ++term) {
                     if (!sum.how->includes(term)) continue;
                     visit({*sum.from[term], elements.box, elements.order, term});
                   }
                 },
                 [&](const LowRank& low_rank) { visit_reads(low_rank, elements.box, visit); },
                 [&](const Merge& merge) { visit_reads(merge, elements.box, visit); },
                 [&](const Join& join) {
                   for (const Portion& portion : portions_of(join, elements)) {
                     for_each_read(portion.elements, visit);
                   }
                 }},
      elements.value->op);
}

}  // namespace ckavg
