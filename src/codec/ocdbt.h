// TensorStore's OCDBT: a map from keys to bytes, stored as a B-tree whose root a manifest names.
//
// Numbers are varints unless a type is given. x[n] is a column of n values, stored together.
//
//   envelope  u32 magic (big-endian), u64 length, version 0, compression, body, u32 CRC-32C
//   files     n, shared[n-1], rest_length[n], base_length[n], the rests' bytes
//   manifest  16-byte id, kind, max_inline, max_node, u8 arity_log2, compression (and i32 level),
//             files, n, generation[n], u8 height[n], file[n], offset[n], length[n], keys[n],
//             tree_bytes[n], indirect_bytes[n], u64 time[n], references to older versions
//   node      u8 height, files, n, shared[n-1], rest_length[n], and then
//    leaf     the rests' bytes, value_length[n], kind[n], file[m], offset[m], the inline values
//    interior common[n], the rests' bytes, file[n], offset[n], length[n], three columns of totals
//
// A path or a key is the first `shared` bytes of the one before it, followed by its own rest.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace ckavg::ocdbt {

constexpr const char* kManifestFile = "manifest.ocdbt";
constexpr std::string_view kManifestMagic = "\x0c\xdb\x3a\x2a";
constexpr std::string_view kNodeMagic = "\x0c\xdb\x20\xde";

/// A larger value cannot be stored within a node.
constexpr uint64_t kLargestInline = 1024;

/// A range of a data file or, if `file` is null, the bytes themselves.
struct StoredValue {
  std::shared_ptr<const std::string>
      file;  ///< Relative to the store's folder, and never outside it.
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string bytes;
};

using Table = std::map<std::string, StoredValue, std::less<>>;

/// Reads every key of the newest version. `read_node` returns the bytes of a range of a data file.
Table read(std::string_view manifest,
           const std::function<std::string(const StoredValue&)>& read_node);

struct WrittenTree {
  std::string manifest;
  std::string leaf;
};

/// Writes a tree of one uncompressed leaf, which is to be the whole of the file `leaf_file`.
WrittenTree write(const Table& table, const std::string& leaf_file);

/// Throws unless `path` is relative and has no ".." in it.
void check_stays_inside(std::string_view path);

}  // namespace ckavg::ocdbt
