#include "engine/file_writer.h"

#include "store/hashing_sink.h"

namespace ckavg {
namespace {

// Returns the address at which the range's CRC32C will be stored, if the format needs a CRC32C
// anyway. Otherwise returns null, and the file's checksum has to pass over the range's bytes
// itself.
const uint32_t* known_crc32c(const Range& range) {
  if (range.crc == Crc::crc32c) return &range.checksum;
  const auto* record = std::get_if<RecordPtr>(&range.content);
  return record != nullptr && (*record)->crc == Crc::crc32c ? &(*record)->checksum : nullptr;
}

// Returns the copied records of a file, joined wherever they are neighbours in both the input and
// the output.
std::vector<CopiedRun> copied_runs(const OutputFile& file) {
  std::vector<CopiedRun> runs;
  for (const Range& range : file.ranges) {
    const auto* copied = std::get_if<RecordPtr>(&range.content);
    if (copied == nullptr) continue;
    const Record& record = **copied;
    if (!runs.empty() && runs.back().source == record.source &&
        runs.back().from + runs.back().size == record.offset &&
        runs.back().offset + runs.back().size == range.offset) {
      runs.back().size += record.size;
    } else {
      runs.push_back({record.source, record.offset, range.offset, record.size});
    }
  }
  return runs;
}

}  // namespace

Sink& FileWriter::sink() {
  const std::scoped_lock lock(mutex_);
  if (sink_) return *sink_;
  std::unique_ptr<Sink> opened = open_sink_(file_);
  if (file_.take_sha256) opened = with_sha256(std::move(opened), file_.size, file_.take_sha256);
  sink_ = std::move(opened);
  taken_over_ = sink_->take_over(copied_runs(file_));
  return *sink_;
}

const ByteRanges& FileWriter::taken_over() {
  sink();
  return taken_over_;
}

void FileWriter::write(const Range& range, uint64_t start, std::string_view bytes) {
  const uint64_t first = range.offset + start;
  if (file_.wants_checksum && known_crc32c(range) == nullptr) ledger_.add(first, bytes);
  Sink& out = sink();
  for (const auto& [offset, size, is_taken_over] : taken_over_.split(first, bytes.size())) {
    if (!is_taken_over) out.write(offset, bytes.substr(offset - first, size));
  }
}

void FileWriter::write(const std::vector<Patch>& patches) {
  for (const Patch& patch : patches) {
    sink().write(patch.offset, patch.bytes);
    if (file_.wants_checksum) ledger_.add(patch.offset, patch.bytes);
  }
}

void FileWriter::finish(const Range& range) {
  if (!file_.frame_range) return;
  write(file_.frame_range(static_cast<size_t>(&range - file_.ranges.data()), range));
}

void FileWriter::finish() {
  Sink& out = sink();
  if (file_.frame) write(file_.frame(file_, layout_));
  if (file_.wants_checksum) finish_checksum();
  out.finish();
  sink_.reset();
  is_finished_ = true;
}

void FileWriter::finish_checksum() {
  for (const Range& range : file_.ranges) {
    if (const uint32_t* known = known_crc32c(range)) {
      ledger_.add_known(range.offset, size_of(range.content), *known);
    }
  }
  // Bytes that were never written are padding, and read as zeros.
  for (const auto& [offset, size] : ledger_.gaps()) ledger_.add(offset, std::string(size, '\0'));
  file_.checksum = ledger_.total().value_or(0);
}

}  // namespace ckavg
