#include "engine/reduction.h"

#include <atomic>
#include <deque>

#include "engine/convert.h"
#include "engine/engine.h"
#include "engine/scan.h"
#include "engine/tensor_reader.h"
#include "os/parallel.h"
#include "store/read_ahead.h"

namespace ckavg {
namespace {

// One thread uses each.
class NumberReader {
 public:
  explicit NumberReader(Verifier* verifier = nullptr) : reader_(verifier) {}

  std::span<const Numbers> read(const Elements& elements) {
    numbers_.clear();
    for (const Tensor* source : elements.value->sources) {
      if (buffers_.size() == numbers_.size()) buffers_.emplace_back();
      const std::span<char> bytes = reader_.read(*source, elements.box, elements.order);
      const DType component = component_of(source->dtype());
      const Numbers numbers =
          buffers_[numbers_.size()].take<double>(bytes.size() / size_of(component));
      decode(component, bytes.data(), numbers);
      numbers_.push_back(numbers);
    }
    return numbers_;
  }

 private:
  TensorReader reader_;
  std::deque<Buffer> buffers_;
  std::vector<Numbers> numbers_;
};

void add_spans_of(const Elements& item, std::vector<Span>& spans) {
  for (const Tensor* source : item.value->sources) add_spans(*source, item.box, spans);
}

}  // namespace

void reduce(std::span<const Elements> items, const Measure& measure, const RunOptions& options) {
  Verifier verifier(options.verify);
  uint64_t total = 0;
  for (const Elements& item : items) {
    for (const Tensor* source : item.value->sources) verifier.expect(*source, item.box);
    total += bytes_to_read(item);
  }
  const unsigned threads = thread_count(options.threads);
  std::deque<NumberReader> readers;
  for (unsigned i = 0; i < threads; ++i) readers.emplace_back(&verifier);

  std::atomic<uint64_t> done = 0;
  const auto read_item = [&](uint64_t i, unsigned thread) {
    const auto& [value, box, order] = items[i];
    const BoxCutter chunks(box, order, kChunkBytes / sizeof(double));
    for (uint64_t chunk = 0; chunk < chunks.count(); ++chunk) {
      measure(i, readers[thread].read({value, chunks.cut(chunk).box, order}));
    }
    done += bytes_to_read(items[i]);
  };
  ReadAhead ahead(
      items.size(), [&](uint64_t i, std::vector<Span>& spans) { add_spans_of(items[i], spans); },
      options.buffer);
  parallel_for(
      items.size(), threads,
      [&](uint64_t i, unsigned thread) { ahead.run(i, [&] { read_item(i, thread); }); },
      [&] {
        check_interrupt(options);
        if (options.progress) options.progress(done, total);
      });
  finish_verifying(verifier, options);
}

void reduce_samples(std::span<const Elements> items, const Measure& measure) {
  std::vector<Span> spans;
  for (const Elements& item : items) add_spans_of(item, spans);
  const Fetch fetch(std::move(spans));
  NumberReader reader;
  for (size_t i = 0; i < items.size(); ++i) measure(i, reader.read(items[i]));
}

ValuePtr side_by_side(std::vector<const Tensor*> tensors) {
  const DType dtype = tensors.front()->dtype();
  return std::make_shared<Value>(Value{.dtype = dtype, .sources = std::move(tensors)});
}

}  // namespace ckavg
