#include "model/layout.h"

#include "base/fail.h"

namespace ckavg {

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
  uint64_t width = 0;
  for (const Tensor* source : elements->value->sources) width += size_of(source->dtype());
  return width * volume(elements->box.extent);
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
