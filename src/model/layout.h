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

/// A record to copy, or elements to compute.
using Content = std::variant<RecordPtr, Elements>;

uint64_t size_of(const Content& content);
uint64_t bytes_to_read(const Content& content);

struct Range {
  uint64_t offset = 0;
  Content content;
  Crc crc = Crc::none;
  uint32_t checksum = 0;  ///< The engine fills this in.
};

struct Layout;

struct OutputFile {
  std::string name;  ///< Within the output folder. Empty if the output is this one file.
  uint64_t size = 0;
  std::vector<Range> ranges;

  /// Gives the header or trailer of the range with this number, as soon as the range's checksum is
  /// known. A store that uploads in parts holds each part in memory until the part is complete, so
  /// these bytes should not wait for `frame`.
  std::function<std::vector<Patch>(size_t number, const Range&)> frame_range;

  /// Gives all the remaining bytes, once every range's checksum is known. A file with no ranges is
  /// framed last, so its contents may depend on the checksums of the other files.
  std::function<std::vector<Patch>(const OutputFile&, const Layout&)> frame;

  /// If set, `ranges` holds placeholders of the right sizes, and this function gives the real
  /// ranges. The engine calls it only for files that it writes, so a part opens no input of another
  /// part.
  std::function<OutputFile()> lay_out_in_full;

  /// The CRC32C of the whole file, which the engine fills in if `wants_checksum` is set.
  bool wants_checksum = false;
  uint32_t checksum = 0;

  /// If set, the engine passes the file's SHA-256 to this function, in hexadecimal, before it
  /// frames the files that have no ranges.
  std::function<void(std::string)> take_sha256;

  static OutputFile of_bytes(std::string name, std::string bytes);
  static OutputFile copy_of(std::string name, const SourcePtr& source);
};

struct Layout {
  std::vector<OutputFile> files;
  Diagnostics diagnostics;

  static Layout single(OutputFile file);

  [[nodiscard]] bool is_folder() const { return !files.front().name.empty(); }
  [[nodiscard]] uint64_t size() const;

  /// The names of a folder's files. Empty if the output is one file.
  [[nodiscard]] std::vector<std::string> names() const;
};

}  // namespace ckavg
