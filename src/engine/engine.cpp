#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "base/fail.h"
#include "engine/evaluator.h"
#include "engine/file_writer.h"
#include "engine/measuring.h"
#include "engine/preparation.h"
#include "engine/scan.h"
#include "engine/schedule.h"
#include "os/parallel.h"
#include "store/download_cache.h"
#include "store/read_ahead.h"

namespace ckavg {
namespace {

BoxCutter cut_elements(const Elements& elements, uint64_t chunk_bytes) {
  const Value& value = *elements.value;
  // `chunk_bytes` counts output bytes. Chunks of 8-bit floats and of summed integers are smaller,
  // because their accumulators are much wider than their elements.
  const bool integers =
      !std::holds_alternative<Copy>(value.op) && family_of(value.dtype) == Family::integer;
  // Chunks of a merge are smaller too, because a merge holds its operands as float32.
  const bool is_merge =
      std::holds_alternative<LowRank>(value.op) || std::holds_alternative<Merge>(value.op);
  const uint64_t least = is_merge ? sizeof(float) : 2;
  const uint64_t width = integers ? sizeof(Int128) : std::max(size_of(value.dtype), least);
  return {elements.box, elements.order, chunk_bytes / width};
}

// What all the batches of one output share.
struct Work {
  const RunOptions& options;
  Pacing pacing;
  uint64_t total = 0;  // The bytes to read.
  std::atomic<uint64_t> done = 0;
  DownloadCache rereads{DownloadCache::Keeps::only_rereads, std::nullopt};
  Verifier verifier{options.verify};
  Findings findings;

  void poll() const {
    check_interrupt(options);
    if (options.progress) options.progress(done, total);
  }
};

// Writes some of an output's files, chunk by chunk, on all the threads.
class Batch {
 public:
  Batch(std::span<FileWriter* const> files, Work& work)
      : work_(work),
        chunk_bytes_(work.pacing.chunk_bytes),
        buffer_(work.pacing.is_sent_in_parts ? work.options.buffer / 2 : work.options.buffer),
        factors_(chosen_kernels().merge.panel_width),
        chunks_(work.pacing.is_sent_in_parts) {
    for (FileWriter* writer : files) {
      FileJob& job = files_.emplace_back(*writer);
      for (Range& range : writer->file().ranges) add_range(job, range);
    }
    for (unsigned i = 0; i < thread_count(work.options.threads); ++i) {
      workers_.emplace_back(chosen_kernels(), factors_, work.verifier, work.findings);
    }
  }

  void run() {
    ReadAhead ahead(chunks_.total(), std::bind_front(&Batch::add_spans_of, this), buffer_);
    parallel_for(
        chunks_.total(), static_cast<unsigned>(workers_.size()),
        [&](uint64_t chunk, unsigned thread) {
          ahead.run(chunk, [&] { run_chunk(chunk, workers_[thread]); });
        },
        [&] { work_.poll(); });
  }

 private:
  struct FileJob {
    explicit FileJob(FileWriter& file_writer) : writer(file_writer) {}

    FileWriter& writer;
    std::atomic<uint64_t> chunks_left = 0;
  };

  struct RangeJob {
    RangeJob(FileJob& file_job, Range& written) : file(file_job), range(written) {}

    FileJob& file;
    Range& range;
    uint64_t chunk_bytes = 0;
    std::atomic<uint64_t> chunks_left = 0;
    std::unique_ptr<ChecksumLedger> ledger;  // Null if the checksum is known, or not wanted.

    // If not null, the chunks that lie within these ranges of the output are not read.
    const ByteRanges* unread = nullptr;
  };

  struct Worker {
    Worker(const Kernels& kernels, FactorCache& factors, Verifier& verifier, Findings& findings)
        : reader(&verifier), evaluator(kernels, factors, reader, findings) {}

    TensorReader reader;
    Evaluator evaluator;
  };

  void add_range(FileJob& file, Range& range) {
    RangeJob& job = ranges_.emplace_back(file, range);
    job.chunk_bytes = chunk_bytes_;
    const auto* record = std::get_if<RecordPtr>(&range.content);
    // Reusing the CRC saves a pass. A damaged record that goes unverified then still fails its CRC
    // in the output.
    if (record != nullptr && (*record)->crc == range.crc) {
      range.checksum = (*record)->checksum;
    } else if (range.crc != Crc::none) {
      job.ledger = std::make_unique<ChecksumLedger>(range.crc, size_of(range.content));
    }
    // An empty range gets one chunk too, since the range may have a header or trailer to write.
    const uint64_t chunks = std::max<uint64_t>(
        1, record != nullptr ? prepare_copy(job, *record)
                             : prepare_elements(job, std::get<Elements>(range.content)));
    job.chunks_left = chunks;
    file.chunks_left += chunks;
    chunks_.add(ranges_.size() - 1, chunks, files_.size() - 1, record != nullptr);
  }

  // The two `prepare` methods return the range's number of chunks.

  uint64_t prepare_copy(RangeJob& job, const RecordPtr& record) {
    record->source->expect_copy(record->offset, record->size);
    const bool is_verified = work_.options.verify && record->crc != Crc::none;
    const bool needs_bytes = job.ledger || job.file.writer.file().wants_checksum ||
                             (is_verified && !job.range.may_go_unread);
    // Only a download is worth avoiding, so the blocks that a reflink shares are still verified.
    if (work_.pacing.is_sent_in_parts && !needs_bytes) {
      const ByteRanges& taken = job.file.writer.taken_over();
      if (std::ranges::any_of(taken.split(job.range.offset, record->size),
                              &ByteRanges::Stretch::is_inside)) {
        job.unread = &taken;
      }
    }
    job.unread != nullptr ? work_.verifier.expect(record->source) : work_.verifier.expect(record);
    return (record->size + chunk_bytes_ - 1) / chunk_bytes_;
  }

  uint64_t prepare_elements(RangeJob& job, const Elements& elements) {
    for_each_read(elements,
                  [&](const Read& read) { work_.verifier.expect(read.tensor, read.box); });
    const uint64_t size = size_of(job.range.content);
    if (size > chunk_bytes_ && has_transposed_source(elements)) {
      job.chunk_bytes = band_bytes();
      if (size > job.chunk_bytes) cache_transposed_sources(elements, work_.rereads);
    }
    return cut_elements(elements, job.chunk_bytes).count();
  }

  // Returns the chunk size for a tensor with a transposed source. A wider chunk, or band, makes
  // each read longer. A thread holds a band three times over: as an input, as the sum and as the
  // output.
  [[nodiscard]] uint64_t band_bytes() const {
    const uint64_t affordable = buffer_ / (uint64_t{3} * thread_count(work_.options.threads));
    return std::clamp(affordable, chunk_bytes_, 64 * chunk_bytes_);
  }

  struct CopiedChunk {
    uint64_t start;  // Within the record.
    uint64_t size;
    bool is_read;
  };

  [[nodiscard]] CopiedChunk cut_record(const RangeJob& job, uint64_t chunk) const {
    const uint64_t start = chunk * chunk_bytes_;
    const uint64_t size = std::min(chunk_bytes_, size_of(job.range.content) - start);
    return {start, size,
            job.unread == nullptr || !job.unread->covers(job.range.offset + start, size)};
  }

  void add_spans_of(uint64_t number, std::vector<Span>& spans) const {
    const auto [index, chunk] = chunks_.locate(number);
    const RangeJob& job = ranges_[index];
    if (size_of(job.range.content) == 0) return;
    if (const auto* record = std::get_if<RecordPtr>(&job.range.content)) {
      const auto [start, size, is_read] = cut_record(job, chunk);
      if (is_read) spans.push_back({(*record)->source.get(), (*record)->offset + start, size});
      return;
    }
    const auto& whole = std::get<Elements>(job.range.content);
    const Box box = cut_elements(whole, job.chunk_bytes).cut(chunk).box;
    add_spans({whole.value, box, whole.order}, chunk == 0, spans);
  }

  void run_chunk(uint64_t number, Worker& worker) {
    const auto [index, chunk] = chunks_.locate(number);
    RangeJob& job = ranges_[index];
    if (size_of(job.range.content) > 0) write_chunk(job, chunk, worker);
    if (--job.chunks_left == 0) {
      if (job.ledger) job.range.checksum = job.ledger->total().value_or(0);
      job.file.writer.finish(job.range);
    }
    if (--job.file.chunks_left == 0) job.file.writer.finish();
  }

  void write_chunk(RangeJob& job, uint64_t chunk, Worker& worker) {
    if (const auto* record = std::get_if<RecordPtr>(&job.range.content)) {
      const auto [start, size, is_read] = cut_record(job, chunk);
      if (is_read) write(job, start, {worker.reader.read(**record, start, size).data(), size});
      work_.done += size;
      return;
    }
    const auto& whole = std::get<Elements>(job.range.content);
    BoxCutter::Cut cut = cut_elements(whole, job.chunk_bytes).cut(chunk);
    const Content part = Elements{whole.value, std::move(cut.box), whole.order};
    write(job, cut.start * size_of(whole.value->dtype),
          worker.evaluator.evaluate(std::get<Elements>(part)));
    work_.done += bytes_to_read(part);
  }

  static void write(RangeJob& job, uint64_t start, std::string_view bytes) {
    if (job.ledger) job.ledger->add(start, bytes);
    job.file.writer.write(job.range, start, bytes);
  }

  Work& work_;
  uint64_t chunk_bytes_;
  uint64_t buffer_;  // The share of --buffer that is for reading ahead.
  FactorCache factors_;
  std::deque<FileJob> files_;
  std::deque<RangeJob> ranges_;
  Schedule chunks_;
  std::deque<Worker> workers_;
};

// Splits the files into batches that each have only a few deferred files. An output with no
// deferred file is one batch.
std::vector<std::vector<FileWriter*>> split_into_batches(std::deque<FileWriter>& writers) {
  constexpr size_t kMostDeferred = 32;
  std::vector<std::vector<FileWriter*>> batches(1);
  size_t deferred = 0;
  for (FileWriter& writer : writers) {
    if (writer.file().deferred && ++deferred > kMostDeferred) {
      batches.emplace_back();
      deferred = 1;
    }
    batches.back().push_back(&writer);
  }
  return batches;
}

void write_batch(std::span<FileWriter* const> writers, Work& work) {
  std::vector<const OutputFile*> files;
  for (const FileWriter* writer : writers) {
    if (writer->file().deferred) writer->file().lay_out_deferred();
    files.push_back(&writer->file());
  }
  open_lazy_inputs(files);
  work.poll();
  measure_values(files, work.options);
  Batch(writers, work).run();
  for (const FileWriter* writer : writers) {
    if (writer->file().deferred && writer->is_finished()) writer->file().free_ranges();
  }
}

}  // namespace

Diagnostics run_engine(Layout& layout, const OpenSink& open_sink, const RunOptions& options,
                       Pacing pacing) {
  Work work{.options = options, .pacing = pacing};
  std::deque<FileWriter> writers;
  for (OutputFile& file : layout.files) {
    writers.emplace_back(file, layout, open_sink);
    work.total += file.bytes_to_read();
  }
  for (const std::vector<FileWriter*>& batch : split_into_batches(writers))
    write_batch(batch, work);
  finish_verifying(work.verifier, options);
  for (FileWriter& writer : writers) {
    if (!writer.is_finished()) writer.finish();
  }
  work.poll();
  return work.findings.diagnostics();
}

void check_interrupt(const RunOptions& options) {
  if (options.should_stop && options.should_stop()) fail(ErrorKind::interrupted, "interrupted");
}

}  // namespace ckavg
