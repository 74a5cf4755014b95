#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "base/fail.h"
#include "engine/averager.h"
#include "engine/schedule.h"
#include "os/parallel.h"

namespace ckavg {
namespace {

BoxCutter cut_elements(const Elements& elements, uint64_t chunk_bytes) {
  const Value& value = *elements.value;
  // A chunk is of the output, unless its sum would then be more than twice as large.
  const bool integers = value.averaged && family_of(value.dtype) == Family::integer;
  const uint64_t width = integers ? sizeof(Int128) : std::max<uint64_t>(size_of(value.dtype), 2);
  return {elements.box, elements.order, chunk_bytes / width};
}

// Where a range's CRC32C will be once it is written, if the format needs that anyway. Otherwise
// null.
const uint32_t* known_crc32c(const Range& range) {
  if (range.crc == Crc::crc32c) return &range.checksum;
  const auto* record = std::get_if<RecordPtr>(&range.content);
  return record != nullptr && (*record)->crc == Crc::crc32c ? &(*record)->checksum : nullptr;
}

class Engine {
 public:
  Engine(Layout& layout, const Arithmetic& arithmetic, const OpenSink& open_sink,
         const RunOptions& options, uint64_t chunk_bytes)
      : layout_(layout),
        open_sink_(open_sink),
        options_(options),
        chunk_bytes_(chunk_bytes),
        verifier_(options.verify) {
    for (OutputFile& file : layout.files) {
      FileJob& job = files_.emplace_back(file);
      for (Range& range : file.ranges) add_range(job, range);
    }
    const Kernels& kernels = chosen_kernels();
    for (unsigned i = 0; i < thread_count(options.threads); ++i) {
      workers_.emplace_back(arithmetic, kernels, verifier_, findings_);
    }
  }

  Diagnostics run() {
    const auto poll = [&] {
      check_interrupt(options_);
      if (options_.progress) options_.progress(done_, total_);
    };
    poll();
    parallel_for(
        chunks_.total(), static_cast<unsigned>(workers_.size()),
        [&](uint64_t chunk, unsigned thread) { run_chunk(chunk, workers_[thread]); }, poll);
    finish_verifying(verifier_, options_);
    for (FileJob& job : files_) {
      if (!job.finished) finish(job);
    }
    poll();
    return findings_.diagnostics();
  }

 private:
  // A file is open only from its first chunk to its last, so any number of them can be written.
  struct FileJob {
    explicit FileJob(OutputFile& output) : file(output), ledger(Crc::crc32c, output.size) {}

    OutputFile& file;
    ChecksumLedger ledger;
    std::mutex mutex;
    std::unique_ptr<Sink> sink;
    std::atomic<uint64_t> chunks_left = 0;
    bool finished = false;
  };

  struct RangeJob {
    FileJob* file;
    Range* range;
    std::unique_ptr<ChecksumLedger> ledger;  // Null if the checksum is known, or not wanted.
  };

  struct Worker {
    Worker(const Arithmetic& arithmetic, const Kernels& kernels, Verifier& verifier,
           Findings& findings)
        : reader(&verifier), averager(arithmetic, kernels, reader, findings) {}

    TensorReader reader;
    Averager averager;
  };

  void add_range(FileJob& file, Range& range) {
    RangeJob job{&file, &range, nullptr};
    bool needs_checksum = range.crc != Crc::none;
    uint64_t chunks = 0;
    if (const auto* record = std::get_if<RecordPtr>(&range.content)) {
      verifier_.expect(**record);
      chunks = ((*record)->size + chunk_bytes_ - 1) / chunk_bytes_;
      // A copy keeps its checksum. That saves a pass, and damage that was not checked for shows.
      if ((*record)->crc == range.crc) {
        range.checksum = (*record)->checksum;
        needs_checksum = false;
      }
    } else {
      const auto& elements = std::get<Elements>(range.content);
      for (const Tensor* source : elements.value->sources) verifier_.expect(*source, elements.box);
      chunks = cut_elements(elements, chunk_bytes_).count();
    }
    if (needs_checksum) {
      job.ledger = std::make_unique<ChecksumLedger>(range.crc, size_of(range.content));
    }
    chunks_.add(ranges_.size(), chunks, files_.size() - 1,
                std::holds_alternative<RecordPtr>(range.content));
    ranges_.push_back(std::move(job));
    file.chunks_left += chunks;
    total_ += bytes_to_read(range.content);
  }

  void run_chunk(uint64_t number, Worker& worker) {
    const auto [index, chunk] = chunks_.locate(number);
    const RangeJob& job = ranges_[index];
    if (const auto* record = std::get_if<RecordPtr>(&job.range->content)) {
      const uint64_t start = chunk * chunk_bytes_;
      const std::span<char> bytes =
          worker.reader.read(**record, start, std::min(chunk_bytes_, (*record)->size - start));
      done_ += bytes.size();
      write(job, start, {bytes.data(), bytes.size()});
    } else {
      const auto& whole = std::get<Elements>(job.range->content);
      BoxCutter::Cut cut = cut_elements(whole, chunk_bytes_).cut(chunk);
      const Content part = Elements{whole.value, std::move(cut.box), whole.order};
      const std::string_view bytes = worker.averager.compute(std::get<Elements>(part));
      done_ += bytes_to_read(part);
      write(job, cut.start * size_of(whole.value->dtype), bytes);
    }
  }

  void write(const RangeJob& job, uint64_t start, std::string_view bytes) {
    if (job.ledger) job.ledger->add(start, bytes);
    if (job.file->file.wants_checksum && !known_crc32c(*job.range)) {
      job.file->ledger.add(job.range->offset + start, bytes);
    }
    sink_of(*job.file).write(job.range->offset + start, bytes);
    if (job.ledger) {
      const std::scoped_lock lock(job.file->mutex);
      job.range->checksum = job.ledger->total().value_or(0);
    }
    if (--job.file->chunks_left == 0) finish(*job.file);
  }

  Sink& sink_of(FileJob& job) {
    const std::scoped_lock lock(job.mutex);
    if (!job.sink) job.sink = open_sink_(job.file);
    return *job.sink;
  }

  void finish(FileJob& job) {
    Sink& sink = sink_of(job);
    if (job.file.frame) {
      for (const Patch& patch : job.file.frame(job.file, layout_)) {
        sink.write(patch.offset, patch.bytes);
        if (job.file.wants_checksum) job.ledger.add(patch.offset, patch.bytes);
      }
    }
    if (job.file.wants_checksum) finish_checksum(job);
    sink.finish();
    job.sink.reset();
    job.finished = true;
  }

  static void finish_checksum(FileJob& job) {
    for (const Range& range : job.file.ranges) {
      if (const uint32_t* known = known_crc32c(range)) {
        job.ledger.add_known(range.offset, size_of(range.content), *known);
      }
    }
    // What was never written is padding.
    for (const auto& [offset, size] : job.ledger.gaps())
      job.ledger.add(offset, std::string(size, '\0'));
    job.file.checksum = job.ledger.total().value_or(0);
  }

  Layout& layout_;
  const OpenSink& open_sink_;
  const RunOptions& options_;
  uint64_t chunk_bytes_;
  Verifier verifier_;
  Findings findings_;
  std::deque<FileJob> files_;
  std::vector<RangeJob> ranges_;
  Schedule chunks_;
  std::deque<Worker> workers_;
  std::atomic<uint64_t> done_ = 0;
  uint64_t total_ = 0;
};

}  // namespace

Diagnostics run_engine(Layout& layout, const Arithmetic& arithmetic, const OpenSink& open_sink,
                       const RunOptions& options, uint64_t chunk_bytes) {
  return Engine(layout, arithmetic, open_sink, options, chunk_bytes).run();
}

void finish_verifying(Verifier& verifier, const RunOptions& options) {
  const std::vector<Verifier::Gap> gaps = verifier.gaps();
  Lane chunks;
  for (size_t i = 0; i < gaps.size(); ++i) {
    chunks.add(i, (gaps[i].size + kChunkBytes - 1) / kChunkBytes);
  }
  const unsigned threads = thread_count(options.threads);
  std::vector<TensorReader> readers;
  readers.reserve(threads);
  for (unsigned i = 0; i < threads; ++i) readers.emplace_back(&verifier);
  parallel_for(
      chunks.total(), threads,
      [&](uint64_t number, unsigned thread) {
        const auto [index, chunk] = chunks.locate(number);
        const Verifier::Gap& gap = gaps[index];
        const uint64_t start = chunk * kChunkBytes;
        readers[thread].read(*gap.record, gap.offset + start,
                             std::min(kChunkBytes, gap.size - start));
      },
      [&] { check_interrupt(options); });
  verifier.check_unchanged();
}

std::vector<uint32_t> checksums_of(std::span<const RecordPtr> records, Crc kind,
                                   const RunOptions& options) {
  std::deque<ChecksumLedger> ledgers;
  Lane chunks;
  for (const RecordPtr& record : records) {
    chunks.add(ledgers.size(), (record->size + kChunkBytes - 1) / kChunkBytes);
    ledgers.emplace_back(kind, record->size);
  }
  std::vector<TensorReader> readers(thread_count(options.threads));
  parallel_for(
      chunks.total(), static_cast<unsigned>(readers.size()),
      [&](uint64_t number, unsigned thread) {
        const auto [index, chunk] = chunks.locate(number);
        const Record& record = *records[index];
        const uint64_t start = chunk * kChunkBytes;
        const std::span<char> bytes =
            readers[thread].read(record, start, std::min(kChunkBytes, record.size - start));
        ledgers[index].add(start, {bytes.data(), bytes.size()});
      },
      [&] { check_interrupt(options); });
  std::vector<uint32_t> checksums;
  for (const ChecksumLedger& ledger : ledgers) checksums.push_back(ledger.total().value_or(0));
  return checksums;
}

void check_interrupt(const RunOptions& options) {
  if (options.should_stop && options.should_stop()) fail(ErrorKind::interrupted, "interrupted");
}

}  // namespace ckavg
