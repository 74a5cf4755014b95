#include "engine/scan.h"

#include <algorithm>
#include <deque>

#include "engine/engine.h"
#include "engine/schedule.h"
#include "os/parallel.h"
#include "store/read_ahead.h"

namespace ckavg {
namespace {

// A callback that receives a span's index, and the span's bytes from offset `start`. Several
// threads call the callback at once.
using Consumer = std::function<void(size_t span, uint64_t start, std::string_view bytes)>;

void scan(const std::vector<Span>& spans, const RunOptions& options, const Consumer& consume) {
  ChunkSequence chunks;
  for (size_t i = 0; i < spans.size(); ++i) {
    chunks.add(i, (spans[i].size + kChunkBytes - 1) / kChunkBytes);
  }
  const auto span_of = [&](uint64_t number) {
    const auto [index, chunk] = chunks.locate(number);
    const uint64_t start = chunk * kChunkBytes;
    const Span& whole = spans[index];
    return Span{whole.source, whole.offset + start, std::min(kChunkBytes, whole.size - start)};
  };
  ReadAhead ahead(
      chunks.total(),
      [&](uint64_t number, std::vector<Span>& out) { out.push_back(span_of(number)); },
      options.buffer);
  std::vector<Buffer> buffers(thread_count(options.threads));
  const auto read = [&](uint64_t number, unsigned thread) {
    const Span span = span_of(number);
    const std::span<char> bytes = buffers[thread].take(span.size);
    ahead.run(number, [&] { span.source->read(span.offset, bytes); });
    const size_t index = chunks.locate(number).job;
    consume(index, span.offset - spans[index].offset, {bytes.data(), bytes.size()});
  };
  parallel_for(chunks.total(), static_cast<unsigned>(buffers.size()), read,
               [&] { check_interrupt(options); });
}

}  // namespace

void finish_verifying(Verifier& verifier, const RunOptions& options) {
  const std::vector<RecordPart> gaps = verifier.gaps();
  std::vector<Span> spans;
  for (const auto& [record, offset, size] : gaps) {
    spans.push_back({record->source.get(), record->offset + offset, size});
  }
  scan(spans, options, [&](size_t i, uint64_t start, std::string_view bytes) {
    verifier.saw(*gaps[i].record, gaps[i].offset + start, bytes);
  });
  verifier.check_unchanged();
}

std::vector<uint32_t> checksums_of(std::span<const RecordPtr> records, Crc kind,
                                   const RunOptions& options) {
  std::deque<ChecksumLedger> ledgers;
  std::vector<Span> spans;
  for (const RecordPtr& record : records) {
    ledgers.emplace_back(kind, record->size);
    spans.push_back({record->source.get(), record->offset, record->size});
  }
  scan(spans, options,
       [&](size_t i, uint64_t start, std::string_view bytes) { ledgers[i].add(start, bytes); });
  std::vector<uint32_t> checksums;
  for (const ChecksumLedger& ledger : ledgers) checksums.push_back(ledger.total().value_or(0));
  return checksums;
}

}  // namespace ckavg
