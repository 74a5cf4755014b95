// The files of an output, and the source of each of their bytes. A format builds a Layout without
// writing anything, and the engine then writes what the Layout describes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/diagnostics.h"
#include "codec/bytes.h"
#include "model/value.h"

namespace ckavg {

/// The source of a range's bytes: a record (a stored byte range) to copy, or elements to compute.
using Content = std::variant<RecordPtr, Elements>;

uint64_t size_of(const Content& content);
uint64_t bytes_to_read(const Content& content);

/// A contiguous byte range of an output file.
struct Range {
  uint64_t offset = 0;
  Content content;
  Crc crc = Crc::none;    ///< Which checksum the format needs of this range, if any.
  uint32_t checksum = 0;  ///< The engine fills this in.

  /// The content is a record that holds no weights. If a server copies the record, the engine need
  /// not download the record just to verify its checksum.
  bool may_go_unread = false;
};

struct Layout;

struct OutputFile {
  std::string name;  ///< Within the output folder. Empty if the output is this one file.
  uint64_t size = 0;
  std::vector<Range> ranges;

  /// Returns the header or trailer of the range with this number. Called as soon as the range's
  /// checksum is known. A store that uploads in parts holds each part in memory until the part is
  /// complete, so these bytes should not wait for `frame`.
  std::function<std::vector<Patch>(size_t number, const Range&)> frame_range;

  /// Returns all the remaining bytes. Called once every range's checksum is known. A file with no
  /// ranges is framed last, so its contents may depend on the checksums of the other files.
  std::function<std::vector<Patch>(const OutputFile&, const Layout&)> frame;

  /// Stands in for the ranges and the frames of a file that is laid out only when it is written.
  struct Deferred {
    std::function<OutputFile()> lay_out;
    uint64_t bytes_to_read = 0;
  };

  /// Set by `defer`. The engine lays out only the files that it writes, and only a few at a time.
  /// So a checkpoint of a thousand ranks never has all its ranges in memory, and with --part a
  /// machine opens no input file that only another part needs.
  std::optional<Deferred> deferred;

  /// The CRC32C of the whole file, which the engine fills in if `wants_checksum` is set.
  bool wants_checksum = false;
  uint32_t checksum = 0;

  /// If set, the engine passes the file's SHA-256 to this function, in hexadecimal, before it
  /// frames the files that have no ranges.
  std::function<void(std::string)> take_sha256;

  static OutputFile of_bytes(std::string name, std::string bytes);
  static OutputFile copy_of(std::string name, const SourcePtr& source);

  /// Frees the ranges and the frames. `lay_out` must return them again, for a file of equal size.
  void defer(std::function<OutputFile()> lay_out);

  /// Gives a deferred file its ranges and frames. `free_ranges` frees them again.
  void lay_out_deferred();
  void free_ranges();

  /// Returns how many bytes of the inputs are read in order to write the file.
  [[nodiscard]] uint64_t bytes_to_read() const;
};

struct Layout {
  std::vector<OutputFile> files;
  Diagnostics diagnostics;

  static Layout single(OutputFile file);

  [[nodiscard]] bool is_folder() const { return !files.front().name.empty(); }
  [[nodiscard]] uint64_t size() const;

  /// Returns the names of a folder's files. Empty if the output is one file.
  [[nodiscard]] std::vector<std::string> names() const;
};

}  // namespace ckavg
