#pragma once

#include <memory>
#include <mutex>
#include <string_view>

#include "engine/engine.h"

namespace ckavg {

/// Writes one file of a layout: the bytes of its ranges, its frames, and its checksum. The file is
/// open only from the first write to `finish`, so any number of files can be written. Any thread
/// may call any method.
class FileWriter {
 public:
  FileWriter(OutputFile& file, const Layout& layout, const OpenSink& open_sink)
      : file_(file), layout_(layout), open_sink_(open_sink), ledger_(Crc::crc32c, file.size) {}

  [[nodiscard]] OutputFile& file() const { return file_; }

  /// Returns the ranges of the file that its store copies by itself. Opens the file.
  const ByteRanges& taken_over();

  /// Writes `bytes` at offset `start` within `range`, except where the store has taken over.
  void write(const Range& range, uint64_t start, std::string_view bytes);

  /// Writes the header or trailer of a range whose checksum is known.
  void finish(const Range& range);

  /// Writes the remaining bytes, once every range is finished.
  void finish();

  [[nodiscard]] bool is_finished() const { return is_finished_; }

 private:
  Sink& sink();
  void write(const std::vector<Patch>& patches);
  void finish_checksum();

  OutputFile& file_;
  const Layout& layout_;
  const OpenSink& open_sink_;
  ChecksumLedger ledger_;
  std::mutex mutex_;
  std::unique_ptr<Sink> sink_;
  ByteRanges taken_over_;
  bool is_finished_ = false;
};

}  // namespace ckavg
