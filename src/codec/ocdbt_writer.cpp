#include <algorithm>
#include <vector>

#include "base/checksum.h"
#include "codec/ocdbt.h"
#include "codec/protobuf.h"

namespace ckavg::ocdbt {
namespace {

using protobuf::put_varint;

std::string in_envelope(std::string_view magic, const std::string& body) {
  constexpr size_t kAroundBody = 18;
  std::string stored(magic);
  put<uint64_t>(stored, body.size() + kAroundBody);
  stored.append(2, '\0');  // Version 0, and no compression.
  stored += body;
  put<uint32_t>(stored, checksum(Crc::crc32c, stored));
  return stored;
}

// Writes the count and the lengths of strings that share no prefix.
void put_lengths(std::string& out, const std::vector<std::string_view>& strings) {
  put_varint(out, strings.size());
  out.append(strings.size() - std::min<size_t>(strings.size(), 1), '\0');
  for (const std::string_view text : strings) put_varint(out, text.size());
}

void put_files(std::string& out, const std::vector<std::string_view>& paths) {
  put_lengths(out, paths);
  out.append(paths.size(), '\0');  // No path has a base.
  for (const std::string_view path : paths) out += path;
}

std::string leaf_body(const Table& table) {
  std::vector<std::string_view> keys;
  std::vector<std::string_view> paths;
  std::map<std::string_view, size_t> path_indexes;
  struct {
    std::string sizes, kinds, files, offsets, inline_bytes;
  } columns;
  for (const auto& [key, value] : table) {
    keys.emplace_back(key);
    put_varint(columns.sizes, value.size);
    put_varint(columns.kinds, value.file ? 1 : 0);
    columns.inline_bytes += value.bytes;
    if (!value.file) continue;
    const auto [known, is_new] = path_indexes.emplace(*value.file, paths.size());
    if (is_new) paths.emplace_back(*value.file);
    put_varint(columns.files, known->second);
    put_varint(columns.offsets, value.offset);
  }
  std::string body(1, '\0');  // The height of a leaf.
  put_files(body, paths);
  put_lengths(body, keys);
  for (const std::string_view key : keys) body += key;
  return body + columns.sizes + columns.kinds + columns.files + columns.offsets +
         columns.inline_bytes;
}

}  // namespace

WrittenTree write(const Table& table, const std::string& leaf_file) {
  std::string leaf = in_envelope(kNodeMagic, leaf_body(table));
  uint64_t indirect_bytes = 0;
  for (const auto& [key, value] : table) indirect_bytes += value.file ? value.size : 0;

  // The id and the time depend only on the contents, so that a rerun writes the same bytes. The
  // settings are those that Orbax uses.
  constexpr uint64_t kLargestNode = 100'000'000;
  constexpr uint8_t kArityLog2 = 4;
  std::string body = digest_of(leaf);
  for (const uint64_t setting :
       {uint64_t{0}, kLargestInline, std::max<uint64_t>(kLargestNode, leaf.size())})
    put_varint(body, setting);
  put<uint8_t>(body, kArityLog2);
  put_varint(body,
             1);  // Any nodes that are added later are compressed, by zstd at its default level.
  put<int32_t>(body, 0);
  put_files(body, {leaf_file});
  // One version: generation 1, whose root has height 0 and lies in file 0 at offset 0.
  body.append("\1\1\0\0\0", 5);
  for (const uint64_t total : {leaf.size(), table.size(), leaf.size(), indirect_bytes})
    put_varint(body, total);
  put<uint64_t>(body, 1);  // The time of the commit, in nanoseconds since 1970.
  put_varint(body, 0);     // There are no older versions.
  return {in_envelope(kManifestMagic, body), std::move(leaf)};
}

}  // namespace ckavg::ocdbt
