#include "formats/tensorflow/bundle_index.h"

#include <bit>

#include "base/fail.h"
#include "base/text.h"
#include "codec/protobuf.h"

namespace ckavg::tensorflow {
namespace {

using protobuf::Message;

enum EntryField : uint8_t { kDType = 1, kShape, kShard, kOffset, kSize, kChecksum, kSlices };
enum HeaderField : uint8_t { kShardCount = 1, kEndianness };
constexpr uint64_t kString = 7;

// Appends `value` in TensorFlow's OrderedCode: big-endian, after a prefix of as many 1 bits as the
// code has bytes.
void put_ordered(std::string& key, int64_t value) {
  const auto bits =
      static_cast<size_t>(std::bit_width(static_cast<uint64_t>(value < 0 ? ~value : value)));
  const size_t size = (bits / 7) + 1;
  const size_t header = 0xffffU << (16 - size);
  for (size_t i = 0; i < size; ++i) {
    const auto byte = static_cast<uint64_t>(value >> std::min<size_t>(8 * (size - 1 - i), 63));
    put<uint8_t>(key, byte ^ (i == 0 ? header >> 8U : i == 1 ? header : 0));
  }
}

struct Slice {
  std::string key;
  Box box;
};

Slice read_slice(const std::string& name, const Shape& shape, const Message& slice) {
  const std::vector<Message> extents = slice.messages(1);
  if (extents.size() != shape.size()) {
    fail(ErrorKind::corrupt, "a slice of {} has the wrong number of dimensions", quote(name));
  }
  Slice read{std::string(1, '\0'), Box::whole(shape)};
  for (const char c : name) {
    read.key += c;
    if (c == '\0' || c == '\xff') read.key += static_cast<char>(~c);
  }
  read.key += {'\0', '\1', shape.empty() ? '\0' : '\1'};
  if (!shape.empty()) put<uint8_t>(read.key, shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const protobuf::Field length = extents[axis].field(2);
    const bool whole = length.stored.empty();
    read.box.origin[axis] = extents[axis].field(1).value;
    if (!whole) read.box.extent[axis] = length.value;
    put_ordered(read.key, static_cast<int64_t>(read.box.origin[axis]));
    put_ordered(read.key, whole ? -1 : static_cast<int64_t>(length.value));
  }
  return read;
}

class IndexReader {
 public:
  IndexReader(const sstable::Table& table, const OpenShard& open_shard) : table_(table) {
    if (!table.contains("")) {
      fail(ErrorKind::corrupt, "it is a table, but has no TensorFlow checkpoint header");
    }
    const Message header(table.at(""));
    if (header.field(kEndianness).value != 0) {
      fail(ErrorKind::unsupported, "it was saved on a big-endian machine");
    }
    const uint64_t count = header.field(kShardCount).value;
    if (count > 99999) fail(ErrorKind::corrupt, "it claims {} shards", count);
    for (uint64_t shard = 0; shard < count; ++shard) shards_.push_back(open_shard(shard, count));
  }

  Variable read(const std::string& name, const Message& entry) {
    Shape shape;
    for (const Message& axis : Message(entry.field(kShape).bytes).messages(2)) {
      shape.push_back(axis.field(1).value);
    }
    limits::kRank.check(shape.size());
    const uint64_t type = entry.field(kDType).value;
    const std::optional<DType> dtype = find_dtype(&DTypeInfo::tensorflow, static_cast<int>(type));

    std::vector<Stored> stored;
    for (const Message& message : entry.messages(kSlices)) {
      naming_.spend(name.size() + (32 * shape.size()));  // Each slice repeats the name and shape.
      stored.push_back(locate(name, read_slice(name, shape, message), dtype));
    }
    if (stored.empty()) stored.push_back(locate(name, {name, Box::whole(shape)}, dtype));

    if (!dtype) {
      Opaque opaque{type == kString ? "a string tensor" : fmt::format("a tensor of dtype {}", type),
                    to_string(shape)};
      for (const Stored& part : stored) opaque.parts.push_back(Tensor::bytes_of(part.record));
      return {name, std::move(opaque), std::move(stored)};
    }
    std::vector<Piece> pieces;
    for (const Stored& part : stored) pieces.push_back(Piece::packed(part.record, part.box));
    return {name, Tensor(name, *dtype, shape, std::move(pieces)), std::move(stored)};
  }

 private:
  [[nodiscard]] Stored locate(const std::string& name, const Slice& slice,
                              std::optional<DType> dtype) const {
    const auto found = table_.find(slice.key);
    if (found == table_.end()) {
      fail(ErrorKind::corrupt, "the slice of {} at {} is missing", quote(name),
           to_string(slice.box.origin));
    }
    const Message entry(found->second);
    const uint64_t shard = entry.field(kShard).value;
    const uint64_t size = entry.field(kSize).value;
    if (shard >= shards_.size() ||
        (dtype && size != checked_multiply(volume(slice.box.extent), size_of(*dtype)))) {
      fail(ErrorKind::corrupt,
           "{} is said to have {} in shard {}, but either that shard does not exist or the size "
           "does not fit the shape",
           quote(name), count_of(size, "byte"), shard);
    }
    const uint32_t checksum = sstable::unmask(static_cast<uint32_t>(entry.field(kChecksum).value));
    const Record record{
        shards_[shard], name, entry.field(kOffset).value, size, dtype ? Crc::crc32c : Crc::none,
        checksum};
    record.source->check_range(record.offset, record.size);
    return {slice.key, std::make_shared<Record>(record), slice.box, checksum};
  }

  const sstable::Table& table_;
  std::vector<SourcePtr> shards_;
  Allowance naming_{limits::kNamingWork};
};

std::string without_fields(std::string_view message, uint64_t first, uint64_t last) {
  std::string kept;
  const Message parsed(message);
  for (const protobuf::Field& field : parsed.fields()) {
    if (field.number < first || field.number > last) kept += field.stored;
  }
  return kept;
}

}  // namespace

std::vector<Variable> read_variables(const sstable::Table& table, const OpenShard& open_shard) {
  IndexReader reader(table, open_shard);
  std::vector<Variable> variables;
  for (const auto& [key, entry] : table) {
    if (!key.empty() && key.front() != '\0') variables.push_back(reader.read(key, Message(entry)));
  }
  return variables;
}

// A string is stored as a varint length, a checksum of the length, and the text. The entry's
// checksum covers the same three fields, but with the length as 32 bits.
std::string read_string(const Variable& variable) {
  const Stored& stored = variable.stored.front();
  const std::string bytes = stored.record->read(limits::kTensorFlowMessage);
  ByteReader in(bytes, "a string tensor");
  const uint64_t size = protobuf::read_varint(in);
  std::string checked;
  put<uint32_t>(checked, size);
  checked += in.take(4);
  checked += in.take(size);
  stored.record->verify(checksum(Crc::crc32c, checked));
  return checked.substr(8);
}

std::string relocated(std::string_view entry, uint64_t offset, uint64_t size, uint32_t checksum) {
  std::string moved = without_fields(entry, kShard, kChecksum);
  protobuf::put_number(moved, kOffset, offset);
  protobuf::put_number(moved, kSize, size);
  protobuf::put_fixed32(moved, kChecksum, sstable::mask(checksum));
  return moved;
}

std::string header_for_one_shard(std::string_view header) {
  std::string single;
  protobuf::put_number(single, kShardCount, 1);
  return single + without_fields(header, kShardCount, kShardCount);
}

std::string scalar_entry(DType dtype) {
  std::string entry;
  protobuf::put_number(entry, kDType, static_cast<uint64_t>(info(dtype).tensorflow));
  protobuf::put_bytes(entry, kShape, "");
  return entry;
}

}  // namespace ckavg::tensorflow
