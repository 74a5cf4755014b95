#include <algorithm>
#include <limits>
#include <vector>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/text.h"
#include "codec/decoder.h"
#include "codec/ocdbt.h"
#include "codec/protobuf.h"

namespace ckavg::ocdbt {
namespace {

using protobuf::read_varint;
using Column = std::vector<uint64_t>;

[[noreturn]] void reject(std::string_view fault) {
  fail(ErrorKind::corrupt, "its OCDBT index is damaged: {}", fault);
}

std::string open_envelope(std::string_view stored, std::string_view magic) {
  ByteReader in(stored, "the OCDBT index");
  if (in.take(magic.size()) != magic) reject("it does not start as a manifest or a node does");
  if (in.read<uint64_t>() != stored.size()) reject("it is not as long as it says");
  const uint64_t version = read_varint(in);
  const uint64_t compression = read_varint(in);
  const std::string_view body = in.take(in.remaining() - std::min<size_t>(in.remaining(), 4));
  const uint32_t found = checksum(Crc::crc32c, in.since(0));
  if (in.read<uint32_t>() != found) reject("its checksum is wrong");
  if (version != 0 || compression > 1) {
    fail(ErrorKind::unsupported, "its OCDBT index has version {} and compression {}", version,
         compression);
  }
  return compression == 0 ? std::string(body)
                          : decode_whole(Compression::zstd, body, limits::kIndexBytes);
}

uint64_t read_count(ByteReader& in) {
  const uint64_t count = read_varint(in);
  limits::kTensors.check(count);
  return count;
}

Column read_column(ByteReader& in, uint64_t count) {
  if (count > in.remaining()) throw EndOfBytes("the OCDBT index");
  Column column(count);
  for (uint64_t& value : column) value = read_varint(in);
  return column;
}

// The lengths of prefix-compressed strings. Other columns may lie between these and the bytes.
struct StringLengths {
  StringLengths(ByteReader& in, uint64_t count)
      : shared(read_column(in, count - std::min<uint64_t>(count, 1))),
        rest(read_column(in, count)) {}

  Column shared;
  Column rest;
};

struct DataFile {
  std::shared_ptr<const std::string> path;
  size_t base_size;  // The paths in a node of this file lack this much of `path`.
};

class TreeReader {
 public:
  explicit TreeReader(const std::function<std::string(const StoredValue&)>& read_node)
      : read_node_(read_node) {}

  Table read_manifest(std::string_view stored) && {
    const std::string body = open_envelope(stored, kManifestMagic);
    ByteReader in(body, "the OCDBT manifest");
    in.take(16);
    if (read_varint(in) != 0)
      fail(ErrorKind::unsupported,
           "its OCDBT store has numbered manifests, which Orbax does not write");
    read_column(in, 2);
    in.take(1);
    if (read_varint(in) == 1) in.take(4);
    const std::vector<DataFile> files = read_files(in, "");
    const uint64_t versions = read_count(in);
    if (versions == 0) reject("it has no version");
    read_column(in, versions);
    const auto height = static_cast<uint8_t>(in.take(versions).back());
    const uint64_t file = read_column(in, versions).back();
    const uint64_t offset = read_column(in, versions).back();
    const uint64_t size = read_column(in, versions).back();
    const bool is_empty = offset == std::numeric_limits<uint64_t>::max();
    if (!is_empty) read_subtree(file_at(files, file), offset, size, height, "");
    return std::move(table_);
  }

 private:
  static const DataFile& file_at(const std::vector<DataFile>& files, uint64_t index) {
    if (index >= files.size()) reject("it refers to a data file that it does not list");
    return files[index];
  }

  std::vector<std::string> read_strings(ByteReader& in, const StringLengths& lengths) {
    std::vector<std::string> strings;
    for (size_t i = 0; i < lengths.rest.size(); ++i) {
      if (i > 0 && lengths.shared[i - 1] > strings.back().size()) reject("a prefix is too long");
      std::string text = i == 0 ? "" : strings.back().substr(0, lengths.shared[i - 1]);
      text += in.take(lengths.rest[i]);
      work_.spend(text.size());
      strings.push_back(std::move(text));
    }
    return strings;
  }

  std::vector<DataFile> read_files(ByteReader& in, const std::string& base) {
    const StringLengths lengths(in, read_count(in));
    const Column base_sizes = read_column(in, lengths.rest.size());
    std::vector<DataFile> files;
    for (const std::string& path : read_strings(in, lengths)) {
      if (base_sizes[files.size()] > path.size()) reject("a prefix is too long");
      work_.spend(base.size());
      files.push_back({std::make_shared<const std::string>(base + path),
                       base.size() + base_sizes[files.size()]});
    }
    return files;
  }

  static StoredValue range_of(const DataFile& file, uint64_t offset, uint64_t size) {
    check_stays_inside(*file.path);
    return {file.path, offset, size};
  }

  // The node's keys lack `prefix`. The height falls at each level, so the recursion ends.
  void read_subtree(const DataFile& file, uint64_t offset, uint64_t size, uint8_t height,
                    const std::string& prefix) {
    limits::kIndexBytes.check(size);
    const std::string body = open_envelope(read_node_(range_of(file, offset, size)), kNodeMagic);
    // A node may be reached many times, and the least work that each time costs is a read.
    work_.spend(size + body.size() + 4096);
    ByteReader in(body, "an OCDBT node");
    if (in.read<uint8_t>() != height) reject("a node is at the wrong height");
    const std::vector<DataFile> files = read_files(in, file.path->substr(0, file.base_size));
    const uint64_t count = read_count(in);
    const StringLengths lengths(in, count);
    if (height == 0) {
      read_leaf(in, files, read_strings(in, lengths), prefix);
      return;
    }
    const Column common = read_column(in, count);
    const std::vector<std::string> keys = read_strings(in, lengths);
    const Column file_indexes = read_column(in, count);
    const Column offsets = read_column(in, count);
    const Column sizes = read_column(in, count);
    for (size_t i = 0; i < count; ++i) {
      if (common[i] > keys[i].size()) reject("a prefix is too long");
      work_.spend(prefix.size());
      read_subtree(file_at(files, file_indexes[i]), offsets[i], sizes[i],
                   static_cast<uint8_t>(height - 1), prefix + keys[i].substr(0, common[i]));
    }
  }

  void read_leaf(ByteReader& in, const std::vector<DataFile>& files,
                 const std::vector<std::string>& keys, const std::string& prefix) {
    const Column sizes = read_column(in, keys.size());
    const Column kinds = read_column(in, keys.size());
    const auto indirect = static_cast<uint64_t>(std::ranges::count(kinds, 1));
    const Column file_indexes = read_column(in, indirect);
    const Column offsets = read_column(in, indirect);
    limits::kTensors.check(table_.size() + keys.size());
    for (size_t i = 0, next = 0; i < keys.size(); ++i) {
      if (kinds[i] > 1) reject("a value is of an unknown kind");
      StoredValue value =
          kinds[i] == 0 ? StoredValue{.size = sizes[i], .bytes = std::string(in.take(sizes[i]))}
                        : range_of(file_at(files, file_indexes[next]), offsets[next], sizes[i]);
      next += kinds[i];
      work_.spend(prefix.size());
      if (!table_.emplace(prefix + keys[i], std::move(value)).second) reject("a key is repeated");
    }
  }

  const std::function<std::string(const StoredValue&)>& read_node_;
  Allowance work_{limits::kNamingWork};
  Table table_;
};

}  // namespace

Table read(std::string_view manifest,
           const std::function<std::string(const StoredValue&)>& read_node) {
  return TreeReader(read_node).read_manifest(manifest);
}

void check_stays_inside(std::string_view path) {
  const std::vector<std::string> parts = split(path, '/');
  const auto is_no_name = [](const std::string& part) { return is_one_of(part, {"", ".", ".."}); };
  if (std::ranges::any_of(parts, is_no_name) || path.find('\0') != std::string_view::npos)
    fail(ErrorKind::corrupt, "it names the path {}, which may lead out of the checkpoint",
         quote(path));
}

}  // namespace ckavg::ocdbt
