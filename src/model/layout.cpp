#include "model/layout.h"

#include <utility>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

uint64_t size_of(const Content& content) {
  if (const auto* record = std::get_if<RecordPtr>(&content)) return (*record)->size;
  const auto& elements = std::get<Elements>(content);
  return volume(elements.box.extent) * size_of(elements.value->dtype);
}

uint64_t bytes_to_read(const Content& content) {
  const auto* elements = std::get_if<Elements>(&content);
  if (elements == nullptr) return size_of(content);
  uint64_t bytes = 0;
  for_each_read(*elements, [&](const Read& read) {
    if (!read.is_shared) bytes += size_of(read.tensor.dtype()) * volume(read.box.extent);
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

void OutputFile::defer(std::function<OutputFile()> lay_out) {
  deferred = Deferred{std::move(lay_out), bytes_to_read()};
  free_ranges();
}

void OutputFile::lay_out_deferred() {
  OutputFile full = deferred.value().lay_out();
  if (full.size != size) {
    fail(ErrorKind::io,
         "the input of {} changed while it was being read. Is a trainer rewriting it?",
         quote(name));
  }
  ranges = std::move(full.ranges);
  frame_range = std::move(full.frame_range);
  frame = std::move(full.frame);
}

void OutputFile::free_ranges() {
  ranges = std::vector<Range>();
  frame_range = nullptr;
  frame = nullptr;
}

uint64_t OutputFile::bytes_to_read() const {
  if (deferred) return deferred->bytes_to_read;
  uint64_t bytes = 0;
  for (const Range& range : ranges) bytes += ckavg::bytes_to_read(range.content);
  return bytes;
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
