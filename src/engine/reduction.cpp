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

// Each thread has its own NumberReader.
class NumberReader {
 public:
  explicit NumberReader(Verifier* verifier = nullptr) : reader_(verifier) {}

  std::span<const Numbers> read(const Region& region) {
    numbers_.clear();
    for (const Tensor* source : region.tensors) {
      if (buffers_.size() == numbers_.size()) buffers_.emplace_back();
      const std::span<char> bytes = reader_.read(*source, region.box, region.order);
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

void add_spans_of(const Region& region, std::vector<Span>& spans) {
  for (const Tensor* source : region.tensors) add_spans(*source, region.box, spans);
}

uint64_t bytes_in(const Region& region) {
  uint64_t width = 0;
  for (const Tensor* tensor : region.tensors) width += size_of(tensor->dtype());
  return width * volume(region.box.extent);
}

}  // namespace

Region Region::whole(std::vector<const Tensor*> tensors) {
  const Shape& shape = tensors.front()->shape();
  return {std::move(tensors), Box::whole(shape), row_major(shape.size())};
}

void reduce(std::span<const Region> regions, const Measure& measure, const RunOptions& options) {
  Verifier verifier(options.verify);
  uint64_t total = 0;
  for (const Region& region : regions) {
    for (const Tensor* source : region.tensors) verifier.expect(*source, region.box);
    total += bytes_in(region);
  }
  const unsigned threads = thread_count(options.threads);
  std::deque<NumberReader> readers;
  for (unsigned i = 0; i < threads; ++i) readers.emplace_back(&verifier);

  std::atomic<uint64_t> done = 0;
  const auto read_region = [&](uint64_t i, unsigned thread) {
    const auto& [tensors, box, order] = regions[i];
    const BoxCutter chunks(box, order, kChunkBytes / sizeof(double));
    for (uint64_t chunk = 0; chunk < chunks.count(); ++chunk) {
      measure(i, readers[thread].read({tensors, chunks.cut(chunk).box, order}));
    }
    done += bytes_in(regions[i]);
  };
  ReadAhead ahead(
      regions.size(),
      [&](uint64_t i, std::vector<Span>& spans) { add_spans_of(regions[i], spans); },
      options.buffer);
  parallel_for(
      regions.size(), threads,
      [&](uint64_t i, unsigned thread) { ahead.run(i, [&] { read_region(i, thread); }); },
      [&] {
        check_interrupt(options);
        if (options.progress) options.progress(done, total);
      });
  finish_verifying(verifier, options);
}

void reduce_samples(std::span<const Region> regions, const Measure& measure) {
  std::vector<Span> spans;
  for (const Region& region : regions) add_spans_of(region, spans);
  const Fetch fetch(std::move(spans));
  NumberReader reader;
  for (size_t i = 0; i < regions.size(); ++i) measure(i, reader.read(regions[i]));
}

}  // namespace ckavg
