#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "base/fail.h"
#include "engine/evaluator.h"
#include "engine/measuring.h"
#include "engine/preparation.h"
#include "engine/scan.h"
#include "engine/schedule.h"
#include "os/parallel.h"
#include "store/download_cache.h"
#include "store/hashing_sink.h"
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

// Returns the address at which the range's CRC32C will be stored, if the format needs a CRC32C
// anyway. Otherwise returns null, and the file's checksum has to pass over the range's bytes
// itself.
const uint32_t* known_crc32c(const Range& range) {
  if (range.crc == Crc::crc32c) return &range.checksum;
  const auto* record = std::get_if<RecordPtr>(&range.content);
  return record != nullptr && (*record)->crc == Crc::crc32c ? &(*record)->checksum : nullptr;
}

class Engine {
 public:
  Engine(Layout& layout, const OpenSink& open_sink, const RunOptions& options, Pacing pacing)
      : layout_(layout),
        open_sink_(open_sink),
        options_(options),
        chunk_bytes_(pacing.chunk_bytes),
        buffer_(pacing.is_sent_in_parts ? options.buffer / 2 : options.buffer),
        verifier_(options.verify),
        factors_(chosen_kernels().merge.panel_width),
        chunks_(pacing.is_sent_in_parts) {
    complete(layout);
    for (OutputFile& file : layout.files) {
      FileJob& job = files_.emplace_back(file);
      for (Range& range : file.ranges) add_range(job, range);
    }
    const Kernels& kernels = chosen_kernels();
    for (unsigned i = 0; i < thread_count(options.threads); ++i) {
      workers_.emplace_back(kernels, factors_, verifier_, findings_);
    }
  }

  Diagnostics run() {
    const auto poll = [&] {
      check_interrupt(options_);
      if (options_.progress) options_.progress(done_, total_);
    };
    poll();
    measure_values(layout_, options_);
    run_chunks(poll);
    finish_verifying(verifier_, options_);
    for (FileJob& job : files_) {
      if (!job.finished) finish(job);
    }
    poll();
    return findings_.diagnostics();
  }

 private:
  // A file is open only from its first chunk to its last, so any number of files can be written.
  struct FileJob {
    explicit FileJob(OutputFile& output) : file(output), ledger(Crc::crc32c, output.size) {}

    OutputFile& file;
    ChecksumLedger ledger;
    std::mutex mutex;
    std::unique_ptr<Sink> sink;
    std::atomic<uint64_t> chunks_left = 0;
    bool finished = false;
  };

  // A half-open interval of offsets within a range.
  struct Stretch {
    uint64_t start = 0;
    uint64_t end = 0;
  };

  struct RangeJob {
    FileJob* file;
    Range* range;
    uint64_t chunk_bytes;
    uint64_t chunks_left = 0;                // Guarded by the file's mutex.
    std::unique_ptr<ChecksumLedger> ledger;  // Null if the checksum is known, or not wanted.

    // The filesystem blocks that the output shares with the input file that is copied. Guarded by
    // the file's mutex.
    std::optional<Stretch> shared;
  };

  struct Worker {
    Worker(const Kernels& kernels, FactorCache& factors, Verifier& verifier, Findings& findings)
        : reader(&verifier), evaluator(kernels, factors, reader, findings) {}

    TensorReader reader;
    Evaluator evaluator;
  };

  void add_range(FileJob& file, Range& range) {
    RangeJob job{&file, &range, chunk_bytes_};
    bool needs_checksum = range.crc != Crc::none;
    uint64_t chunks = 0;
    if (const auto* record = std::get_if<RecordPtr>(&range.content)) {
      verifier_.expect(**record);
      (*record)->source->expect_copy((*record)->offset, (*record)->size);
      chunks = ((*record)->size + chunk_bytes_ - 1) / chunk_bytes_;
      // Reusing the CRC saves a pass. With --no-verify, a damaged record then still fails its CRC
      // in the output.
      if ((*record)->crc == range.crc) {
        range.checksum = (*record)->checksum;
        needs_checksum = false;
      }
    } else {
      const auto& elements = std::get<Elements>(range.content);
      for_each_read(elements, [&](const Read& read) { verifier_.expect(read.tensor, read.box); });
      if (size_of(range.content) > chunk_bytes_ && has_transposed_source(elements)) {
        job.chunk_bytes = band_bytes();
        if (size_of(range.content) > job.chunk_bytes) cache_transposed_sources(elements, rereads_);
      }
      chunks = cut_elements(elements, job.chunk_bytes).count();
    }
    // An empty range gets one chunk too, since the range may have a header or trailer to write.
    chunks = job.chunks_left = std::max<uint64_t>(chunks, 1);
    if (needs_checksum) {
      job.ledger = std::make_unique<ChecksumLedger>(range.crc, size_of(range.content));
    }
    chunks_.add(ranges_.size(), chunks, files_.size() - 1,
                std::holds_alternative<RecordPtr>(range.content));
    ranges_.push_back(std::move(job));
    file.chunks_left += chunks;
    total_ += bytes_to_read(range.content);
  }

  // Returns the chunk size for a tensor with a transposed source. A wider chunk, or band, makes
  // each read longer. A thread holds a band three times over: as an input, as the sum and as the
  // output.
  [[nodiscard]] uint64_t band_bytes() const {
    const uint64_t affordable = buffer_ / (uint64_t{3} * thread_count(options_.threads));
    return std::clamp(affordable, chunk_bytes_, 64 * chunk_bytes_);
  }

  void run_chunks(const std::function<void()>& poll) {
    ReadAhead ahead(chunks_.total(), std::bind_front(&Engine::add_spans_of, this), buffer_);
    parallel_for(
        chunks_.total(), static_cast<unsigned>(workers_.size()),
        [&](uint64_t chunk, unsigned thread) {
          ahead.run(chunk, [&] { run_chunk(chunk, workers_[thread]); });
        },
        poll);
  }

  void add_spans_of(uint64_t number, std::vector<Span>& spans) const {
    const auto [index, chunk] = chunks_.locate(number);
    const RangeJob& job = ranges_[index];
    if (size_of(job.range->content) == 0) return;
    if (const auto* record = std::get_if<RecordPtr>(&job.range->content)) {
      const uint64_t start = chunk * chunk_bytes_;
      spans.push_back({(*record)->source.get(), (*record)->offset + start,
                       std::min(chunk_bytes_, (*record)->size - start)});
      return;
    }
    const auto& whole = std::get<Elements>(job.range->content);
    const Box box = cut_elements(whole, job.chunk_bytes).cut(chunk).box;
    add_spans({whole.value, box, whole.order}, chunk == 0, spans);
  }

  void run_chunk(uint64_t number, Worker& worker) {
    const auto [index, chunk] = chunks_.locate(number);
    RangeJob& job = ranges_[index];
    if (size_of(job.range->content) == 0) {
      write(job, 0, {});
    } else if (const auto* record = std::get_if<RecordPtr>(&job.range->content)) {
      const uint64_t start = chunk * chunk_bytes_;
      const std::span<char> bytes =
          worker.reader.read(**record, start, std::min(chunk_bytes_, (*record)->size - start));
      done_ += bytes.size();
      write(job, start, {bytes.data(), bytes.size()});
    } else {
      const auto& whole = std::get<Elements>(job.range->content);
      BoxCutter::Cut cut = cut_elements(whole, job.chunk_bytes).cut(chunk);
      const Content part = Elements{whole.value, std::move(cut.box), whole.order};
      const std::string_view bytes = worker.evaluator.evaluate(std::get<Elements>(part));
      done_ += bytes_to_read(part);
      write(job, cut.start * size_of(whole.value->dtype), bytes);
    }
  }

  void write(RangeJob& job, uint64_t start, std::string_view bytes) {
    if (job.ledger) job.ledger->add(start, bytes);
    if (job.file->file.wants_checksum && !known_crc32c(*job.range)) {
      job.file->ledger.add(job.range->offset + start, bytes);
    }
    write_unless_shared(job, start, bytes);
    std::unique_lock lock(job.file->mutex);
    const bool is_range_done = --job.chunks_left == 0;
    lock.unlock();
    if (is_range_done) finish(job);
    if (--job.file->chunks_left == 0) finish(*job.file);
  }

  // Writes `bytes`, except for the filesystem blocks that the output shares with the input file
  // that is copied. Shared blocks are read only for their checksum.
  void write_unless_shared(RangeJob& job, uint64_t start, std::string_view bytes) {
    Sink& sink = sink_of(*job.file);
    std::unique_lock lock(job.file->mutex);
    if (!job.shared) job.shared = share(*job.range, sink);
    const uint64_t end = start + bytes.size();
    const uint64_t before = std::clamp(job.shared->start, start, end) - start;
    const uint64_t after = std::clamp(job.shared->end, start, end) - start;
    lock.unlock();
    if (before > 0) sink.write(job.range->offset + start, bytes.substr(0, before));
    if (after < bytes.size()) sink.write(job.range->offset + start + after, bytes.substr(after));
  }

  static Stretch share(const Range& range, Sink& sink) {
    const auto* copied = std::get_if<RecordPtr>(&range.content);
    if (copied == nullptr) return {};
    const Record& record = **copied;
    if (record.size < kLeastShared || record.offset % kSharedBlock != range.offset % kSharedBlock) {
      return {};
    }
    const uint64_t start = (kSharedBlock - (range.offset % kSharedBlock)) % kSharedBlock;
    const uint64_t size = (record.size - start) / kSharedBlock * kSharedBlock;
    if (!sink.share(range.offset + start, *record.source, record.offset + start, size)) return {};
    return {start, start + size};
  }

  void finish(const RangeJob& job) {
    if (job.ledger) job.range->checksum = job.ledger->total().value_or(0);
    const OutputFile& file = job.file->file;
    if (!file.frame_range) return;
    const auto number = static_cast<size_t>(job.range - file.ranges.data());
    write_patches(*job.file, file.frame_range(number, *job.range));
  }

  void write_patches(FileJob& job, const std::vector<Patch>& patches) {
    for (const Patch& patch : patches) {
      sink_of(job).write(patch.offset, patch.bytes);
      if (job.file.wants_checksum) job.ledger.add(patch.offset, patch.bytes);
    }
  }

  Sink& sink_of(FileJob& job) {
    const std::scoped_lock lock(job.mutex);
    if (job.sink) return *job.sink;
    job.sink = open_sink_(job.file);
    if (job.file.take_sha256) {
      job.sink = with_sha256(std::move(job.sink), job.file.size, job.file.take_sha256);
    }
    return *job.sink;
  }

  void finish(FileJob& job) {
    Sink& sink = sink_of(job);
    if (job.file.frame) write_patches(job, job.file.frame(job.file, layout_));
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
    // Bytes that were never written are padding, and read as zeros.
    for (const auto& [offset, size] : job.ledger.gaps())
      job.ledger.add(offset, std::string(size, '\0'));
    job.file.checksum = job.ledger.total().value_or(0);
  }

  Layout& layout_;
  const OpenSink& open_sink_;
  const RunOptions& options_;
  uint64_t chunk_bytes_;
  uint64_t buffer_;  // The share of --buffer that is for reading ahead.
  DownloadCache rereads_{DownloadCache::Keeps::only_rereads, std::nullopt};
  Verifier verifier_;
  FactorCache factors_;
  Findings findings_;
  std::deque<FileJob> files_;
  std::vector<RangeJob> ranges_;
  Schedule chunks_;
  std::deque<Worker> workers_;
  std::atomic<uint64_t> done_ = 0;
  uint64_t total_ = 0;
};

}  // namespace

Diagnostics run_engine(Layout& layout, const OpenSink& open_sink, const RunOptions& options,
                       Pacing pacing) {
  return Engine(layout, open_sink, options, pacing).run();
}

void check_interrupt(const RunOptions& options) {
  if (options.should_stop && options.should_stop()) fail(ErrorKind::interrupted, "interrupted");
}

}  // namespace ckavg
