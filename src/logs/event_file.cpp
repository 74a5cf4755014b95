// TensorBoard's event file is a series of records:
//
//   length (8 bytes)   its checksum (4)   data   the data's checksum (4)
//
// The checksums are masked CRC32Cs. The data is a protobuf message, of which these fields are read:
//
//   Event        1 wall_time   2 step   5 Summary   7 SessionLog
//   Summary      1 Value, repeated
//   Value        1 tag   2 simple_value   8 Tensor
//   Tensor       1 dtype   2 shape   4 raw bytes   5 floats   6 doubles
//   SessionLog   1 status, where 1 is a start

#include <bit>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/text.h"
#include "codec/protobuf.h"
#include "codec/sstable.h"
#include "logs/readers.h"
#include "logs/stream.h"

namespace ckavg::logs {
namespace {

using protobuf::Field;
using protobuf::Message;

constexpr uint64_t kHeaderBytes = 12;
constexpr uint64_t kChecksumBytes = 4;

// Returns whether `record` ends with the checksum of its preceding bytes.
bool has_right_checksum(std::string_view record) {
  const size_t size = record.size() - kChecksumBytes;
  return ByteReader(record.substr(size), "a checksum").read<uint32_t>() ==
         sstable::mask(checksum(Crc::crc32c, record.substr(0, size)));
}

std::optional<double> scalar_in_tensor(const Message& tensor) {
  constexpr uint64_t kFloat = 1;
  constexpr uint64_t kDouble = 2;
  const uint64_t dtype = tensor.field(1).value;
  if (dtype != kFloat && dtype != kDouble) return std::nullopt;
  const Field listed = tensor.field(dtype == kFloat ? 5 : 6);
  const std::string_view bytes = listed.number != 0 ? listed.bytes : tensor.field(4).bytes;
  if (bytes.size() != (dtype == kFloat ? sizeof(float) : sizeof(double))) return std::nullopt;
  ByteReader in(bytes, "a scalar");
  return dtype == kFloat ? in.read<float>() : in.read<double>();
}

std::optional<double> scalar_in(const Message& value) {
  if (const Field simple = value.field(2); simple.number != 0)
    return std::bit_cast<float>(static_cast<uint32_t>(simple.value));
  return scalar_in_tensor(Message(value.field(8).bytes));
}

Row row_of_event(std::string_view data) {
  const Message event(data);
  Row row{.step = static_cast<int64_t>(event.field(2).value),
          .time = std::bit_cast<double>(event.field(1).value),
          .marks_restart = Message(event.field(7).bytes).field(1).value == 1};
  for (const Message& value : Message(event.field(5).bytes).messages(1)) {
    if (const std::optional<double> number = scalar_in(value))
      row.values.push_back({std::string(value.field(1).bytes), *number});
  }
  return row;
}

}  // namespace

Diagnostics read_events(const SourcePtr& file, const RowVisitor& visit) {
  Diagnostics found;
  const auto warn_of_damage = [&](uint64_t offset) {
    if (!found.empty()) return;
    found.add(Code::doubtful_score, "{} is damaged at byte {}, so some scores may be lost or stale",
              quote(file->label()), offset);
  };
  for (ByteStream in(file); in.remaining() >= kHeaderBytes + kChecksumBytes;) {
    const uint64_t start = in.position();
    const std::string_view header = in.peek(kHeaderBytes).substr(0, kHeaderBytes);
    if (!has_right_checksum(header)) {
      warn_of_damage(start);  // Without the length, the next record cannot be found.
      break;
    }
    const auto length = ByteReader(header, "a record's header").read<uint64_t>();
    if (length > in.remaining() - kHeaderBytes - kChecksumBytes) break;
    in.skip(kHeaderBytes);
    const uint64_t size = length + kChecksumBytes;
    if (length <= kLongestRecord) {
      const std::string_view record = in.peek(size).substr(0, size);
      if (!has_right_checksum(record)) {
        warn_of_damage(start);
      } else if (const Row row = row_of_event(record.substr(0, length));
                 !row.values.empty() || row.marks_restart) {
        visit(row);
      }
    }
    in.skip(size);
  }
  return found;
}

}  // namespace ckavg::logs
