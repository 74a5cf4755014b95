// An output, described before a byte of it exists. Formats build these and the engine fills them.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/diagnostics.h"
#include "codec/bytes.h"
#include "model/tensor.h"

namespace ckavg {

struct Value;
using ValuePtr = std::shared_ptr<const Value>;

/// How a value is put together from boxes of other values, which all have its dtype.
struct Join {
  /// A box of `value`, and its `place` in the joined one. The two have the same extent, unless the
  /// joined value is a vector: then the box is laid into it in row-major order.
  struct Block {
    Box place;
    ValuePtr value;
    Box box;
  };

  Shape shape;
  std::vector<Block> blocks;  ///< They fill the shape. Those of a vector are in order.
};

/// The contents of an output tensor. Names that are tied in every input share one Value.
struct Value {
  std::string name;
  DType dtype;
  /// One for each input, in the order of the sum. If it is not `averaged`, the one to copy.
  std::vector<const Tensor*> sources;
  bool averaged = true;
  bool allows_nan = false;   ///< It is never initialised, so NaN in it is no fault.
  bool is_variance = false;  ///< A negative mean is a fault.
  std::optional<Join> join;  ///< If this is set, it has no sources of its own.

  /// If not empty, one for each source: it is their sum with these, and not the average's mean.
  std::vector<double> factors;

  static ValuePtr copy_of(std::string name, const Tensor& tensor);
  static ValuePtr cast_to(DType dtype, const ValuePtr& value);
  static ValuePtr joined(std::string name, DType dtype, Join join);

  [[nodiscard]] const Shape& shape() const { return join ? join->shape : sources.front()->shape(); }
  [[nodiscard]] uint64_t bytes() const { return volume(shape()) * size_of(dtype); }
};

/// A box of a value, packed in the given order.
struct Elements {
  ValuePtr value;
  Box box;
  AxisOrder order;

  /// All of a value in row-major order.
  static Elements whole(const ValuePtr& value);
};

/// A part of some elements of a joined value: where it goes in that value, and what it is.
struct Portion {
  Box place;
  Elements elements;
};

std::vector<Portion> portions_of(const Elements& joined);

/// Calls `visit` with what has to be read for `elements`: themselves or, if they are joined, those
/// that they are joined from.
void for_each_leaf(const Elements& elements, const std::function<void(const Elements&)>& visit);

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

  /// Gives the bytes around the range with this number, as soon as its checksum is known. A store
  /// that sends a file in parts must hold each part until it is full, so they should not wait.
  std::function<std::vector<Patch>(size_t number, const Range&)> frame_range;

  /// Gives all the other bytes, once every range's checksum is known. A file with no ranges is
  /// framed last, so it may use the checksums of the whole layout.
  std::function<std::vector<Patch>(const OutputFile&, const Layout&)> frame;

  /// If set, the ranges above only have their sizes right, and this gives the real ones. The engine
  /// calls it, so nothing is opened for a file that another part writes.
  std::function<OutputFile()> lay_out_in_full;

  /// The CRC32C of the whole file, which the engine fills in if it is wanted.
  bool wants_checksum = false;
  uint32_t checksum = 0;

  /// If set, the engine gives it the file's SHA-256 in hexadecimal, before any file that has no
  /// ranges is framed.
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

  /// Those of a folder's files. Empty if the output is one file.
  [[nodiscard]] std::vector<std::string> names() const;
};

}  // namespace ckavg
