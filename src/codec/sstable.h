// Reads and writes LevelDB's sorted table (SSTable), the format of a TensorFlow checkpoint's index:
//
//   data blocks, a metaindex block, an index block that has a handle for each data block
//   footer   the handles of those two (varint offset and size), padding to 40 bytes, a magic number
//
//   block    entries, the 32-bit offsets of those that share no prefix, their 32-bit count
//            and then, outside its size, a compression byte and the masked CRC32C of both
//   entry    varints for the bytes shared with the last key, the new ones, and the value's; then
//            the new bytes of the key, and the value
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace ckavg::sstable {

using Table = std::map<std::string, std::string>;

Table read(std::string_view bytes);
std::string write(const Table& table);

/// Convert a CRC to and from its stored form. LevelDB scrambles stored CRCs, because the CRC of
/// bytes that contain their own CRC is degenerate.
uint32_t mask(uint32_t checksum);
uint32_t unmask(uint32_t masked);

}  // namespace ckavg::sstable
