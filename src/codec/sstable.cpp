#include "codec/sstable.h"

#include <snappy.h>

#include <bit>
#include <vector>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/limits.h"
#include "codec/protobuf.h"

namespace ckavg::sstable {
namespace {

using protobuf::put_varint;
using protobuf::read_varint;

constexpr uint64_t kMagic = 0xdb4775248b80fb57;
constexpr size_t kFooterSize = 48;
constexpr size_t kBlockSize = size_t{256} << 10U;
constexpr uint8_t kSnappy = 1;
constexpr uint32_t kMaskDelta = 0xa282ead8;

std::string uncompress(std::string_view block) {
  size_t size = 0;
  std::string bytes;
  // Validate first, so that a false size in a damaged block is never allocated.
  if (!snappy::GetUncompressedLength(block.data(), block.size(), &size) ||
      !snappy::IsValidCompressedBuffer(block.data(), block.size())) {
    fail(ErrorKind::corrupt, "it is damaged: a block is not valid Snappy");
  }
  limits::kIndexBytes.check(size);
  snappy::Uncompress(block.data(), block.size(), &bytes);
  return bytes;
}

std::string read_block(std::string_view file, ByteReader& handle) {
  ByteReader in(file, "the table");
  in.take(read_varint(handle));
  const size_t start = in.position();
  const std::string_view block = in.take(read_varint(handle));
  const auto compression = in.read<uint8_t>();
  const uint32_t found = checksum(Crc::crc32c, in.since(start));
  if (found != unmask(in.read<uint32_t>())) {
    fail(ErrorKind::corrupt, "it is damaged: the block at byte {} fails its checksum", start);
  }
  if (compression > kSnappy) fail(ErrorKind::unsupported, "the table has an unknown compression");
  return compression == kSnappy ? uncompress(block) : std::string(block);
}

void read_entries(std::string_view block, Table& table, Allowance& key_bytes) {
  const uint64_t restarts =
      ByteReader(block.substr(block.size() - std::min<size_t>(block.size(), 4)), "a block")
          .read<uint32_t>();
  if (4 * (restarts + 1) > block.size()) throw EndOfBytes("a block");
  std::string key;
  for (ByteReader in(block.substr(0, block.size() - (4 * (restarts + 1))), "a block");
       in.remaining() > 0;) {
    const uint64_t shared = read_varint(in);
    const uint64_t added = read_varint(in);
    const uint64_t value_size = read_varint(in);
    if (shared > key.size())
      fail(ErrorKind::corrupt,
           "it is damaged: a key shares a prefix that is longer than the previous key");
    key.resize(shared);
    key += in.take(added);
    key_bytes.spend(key.size());  // Shared prefixes let a small table repeat long keys.
    limits::kTensors.check(table.size() + 1);
    if (!table.empty() && key <= table.rbegin()->first) {
      fail(ErrorKind::corrupt, "it is damaged: its keys are out of order");
    }
    table.emplace_hint(table.end(), key, in.take(value_size));
  }
}

// Builds a block without prefix compression, since the table is tiny beside the data that it
// indexes.
class BlockBuilder {
 public:
  void add(std::string_view key, std::string_view value) {
    starts_.push_back(bytes_.size());
    for (const size_t size : {size_t{0}, key.size(), value.size()}) put_varint(bytes_, size);
    bytes_.append(key).append(value);
  }

  [[nodiscard]] size_t size() const { return bytes_.size(); }

  // Appends the block to `file`, resets the builder, and returns the block's handle.
  std::string finish(std::string& file) {
    if (starts_.empty()) starts_.push_back(0);
    for (const size_t start : starts_) put<uint32_t>(bytes_, start);
    put<uint32_t>(bytes_, starts_.size());
    std::string handle;
    put_varint(handle, file.size());
    put_varint(handle, bytes_.size());
    bytes_ += '\0';  // Not compressed.
    file += bytes_;
    put<uint32_t>(file, mask(checksum(Crc::crc32c, bytes_)));
    *this = {};
    return handle;
  }

 private:
  std::string bytes_;
  std::vector<size_t> starts_;
};

}  // namespace

Table read(std::string_view bytes) {
  if (bytes.size() < kFooterSize ||
      ByteReader(bytes.substr(bytes.size() - 8), "").read<uint64_t>() != kMagic) {
    fail(ErrorKind::corrupt,
         "it is truncated, or not a TensorFlow index: it lacks a table's footer");
  }
  ByteReader footer(bytes.substr(bytes.size() - kFooterSize), "the footer");
  read_block(bytes, footer);  // The metaindex, which is empty.
  Table handles;
  Allowance key_bytes(limits::kNamingWork);
  read_entries(read_block(bytes, footer), handles, key_bytes);
  Table table;
  Allowance block_bytes(limits::kIndexBytes);
  uint64_t stored_bytes = 0;
  for (const auto& [separator, stored] : handles) {
    ByteReader handle(stored, "a block's handle");
    ByteReader place = handle;
    const std::string block = read_block(bytes, handle);
    read_varint(place);
    stored_bytes += read_varint(place);
    if (stored_bytes > bytes.size()) fail(ErrorKind::corrupt, "it is damaged: its blocks overlap");
    block_bytes.spend(block.size());
    read_entries(block, table, key_bytes);
  }
  return table;
}

std::string write(const Table& table) {
  std::string file;
  BlockBuilder block;
  BlockBuilder index;
  for (const auto& [key, value] : table) {
    block.add(key, value);
    if (block.size() >= kBlockSize || key == table.rbegin()->first) {
      index.add(key, block.finish(file));
    }
  }
  std::string footer = block.finish(file);
  footer += index.finish(file);
  footer.resize(kFooterSize - sizeof kMagic);
  put<uint64_t>(footer, kMagic);
  return file + footer;
}

uint32_t mask(uint32_t checksum) { return std::rotr(checksum, 15) + kMaskDelta; }
uint32_t unmask(uint32_t masked) { return std::rotl(masked - kMaskDelta, 15); }

}  // namespace ckavg::sstable
