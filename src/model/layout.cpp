#include "model/layout.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace ckavg {

namespace {

void add_same_shaped(const Join::Block& block, const Elements& joined,
                     std::vector<Portion>& portions) {
  Portion portion{block.place, {block.value, block.box, joined.order}};
  for (size_t axis = 0; axis < block.place.extent.size(); ++axis) {
    const auto [start, extent] = shared_span(joined.box, block.place, axis);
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

}  // namespace

ValuePtr Value::copy_of(std::string name, const Tensor& tensor) {
  return std::make_shared<Value>(Value{
      .name = std::move(name), .dtype = tensor.dtype(), .sources = {&tensor}, .averaged = false});
}

ValuePtr Value::cast_to(DType dtype, const ValuePtr& value) {
  if (value->dtype == dtype) return value;
  Value cast = *value;
  cast.dtype = dtype;
  if (!std::exchange(cast.averaged, true)) cast.factors = {1};  // A copy would not be converted.
  if (cast.join) {
    for (Join::Block& block : cast.join->blocks) block.value = cast_to(dtype, block.value);
  }
  return std::make_shared<Value>(std::move(cast));
}

ValuePtr Value::joined(std::string name, DType dtype, Join join) {
  return std::make_shared<Value>(
      Value{.name = std::move(name), .dtype = dtype, .join = std::move(join)});
}

std::vector<Portion> portions_of(const Elements& joined) {
  const std::vector<Join::Block>& blocks = joined.value->join.value().blocks;
  std::vector<Portion> portions;
  if (joined.box.extent.size() != 1) {
    for (const Join::Block& block : blocks) {
      if (overlap(block.place, joined.box)) add_same_shaped(block, joined, portions);
    }
    return portions;
  }
  // A vector may hold thousands of tensors, so the first that matters is searched for.
  const auto end_of = [](const Box& box) { return box.origin[0] + box.extent[0]; };
  auto block = std::ranges::partition_point(
      blocks, [&](const Join::Block& one) { return end_of(one.place) <= joined.box.origin[0]; });
  for (; block != blocks.end() && block->place.origin[0] < end_of(joined.box); ++block) {
    add_flattened(*block, joined.box, portions);
  }
  return portions;
}

void for_each_leaf(const Elements& elements, const std::function<void(const Elements&)>& visit) {
  if (!elements.value->join) {
    visit(elements);
    return;
  }
  for (const Portion& portion : portions_of(elements)) for_each_leaf(portion.elements, visit);
}

Elements Elements::whole(const ValuePtr& value) {
  return {value, Box::whole(value->shape()), row_major(value->shape().size())};
}

uint64_t size_of(const Content& content) {
  if (const auto* record = std::get_if<RecordPtr>(&content)) return (*record)->size;
  const auto& elements = std::get<Elements>(content);
  return volume(elements.box.extent) * size_of(elements.value->dtype);
}

uint64_t bytes_to_read(const Content& content) {
  const auto* elements = std::get_if<Elements>(&content);
  if (elements == nullptr) return size_of(content);
  uint64_t bytes = 0;
  for_each_leaf(*elements, [&](const Elements& leaf) {
    for (const Tensor* source : leaf.value->sources) {
      bytes += size_of(source->dtype()) * volume(leaf.box.extent);
    }
  });
  return bytes;
}

OutputFile OutputFile::of_bytes(std::string name, std::string bytes) {
  const SourcePtr source = source_from_bytes(name, std::move(bytes));
  return copy_of(std::move(name), source);
}

OutputFile OutputFile::copy_of(std::string name, const SourcePtr& source) {
  return {.name = std::move(name),
          .size = source->size(),
          .ranges = {{.content = whole_record(source)}}};
}

Layout Layout::single(OutputFile file) {
  Layout layout;
  layout.files.push_back(std::move(file));
  return layout;
}

std::vector<std::string> Layout::names() const {
  std::vector<std::string> listed;
  for (const OutputFile& file : files) {
    if (!file.name.empty()) listed.push_back(file.name);
  }
  return listed;
}

uint64_t Layout::size() const {
  uint64_t total = 0;
  for (const OutputFile& file : files) total = checked_add(total, file.size);
  return total;
}

}  // namespace ckavg
