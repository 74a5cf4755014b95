// Reads the structure of a MessagePack file, but not the large payloads in it. msgpack-cxx does the
// parsing and the packing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "store/record.h"

namespace ckavg::message_pack {

struct Node {
  enum class Kind : uint8_t { map, list, text, binary, extension, other };

  Kind kind = Kind::other;

  /// The node's own encoding, without its children or its payload. For a map, only the count.
  std::string header;

  /// A list's items, or a map's keys and values in turn.
  std::vector<Node> children;

  /// Where the bytes of a binary or an extension are in the source.
  uint64_t payload_offset = 0;
  uint64_t payload_size = 0;
  int8_t extension_type = 0;

  std::string text;
  std::optional<int64_t> integer;
  std::optional<double> real;
};

/// Parses the one value that fills these bytes of `source`.
Node read(const Source& source, uint64_t offset, uint64_t size);

std::string map_header(size_t pairs);
std::string list_header(size_t items);
std::string binary_header(uint32_t size);
std::string extension_header(uint32_t size, int8_t type);
std::string packed(uint64_t number);
std::string packed(std::string_view text);

}  // namespace ckavg::message_pack
