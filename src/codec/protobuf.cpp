#include "codec/protobuf.h"

#include "base/fail.h"
#include "base/limits.h"

namespace ckavg::protobuf {
namespace {

constexpr uint64_t kVarint = 0;
constexpr uint64_t kFixed64 = 1;
constexpr uint64_t kBytes = 2;
constexpr uint64_t kFixed32 = 5;

}  // namespace

uint64_t read_varint(ByteReader& in) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const uint64_t byte = in.read<uint8_t>();
    value |= (byte & 0x7fU) << shift;
    if (byte < 0x80) return value;
  }
  fail(ErrorKind::corrupt, "it is damaged: a number has more than 64 bits");
}

void put_varint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7U) put<uint8_t>(out, value | 0x80U);
  put<uint8_t>(out, value);
}

Message::Message(std::string_view bytes) {
  limits::kTensorFlowMessage.check(bytes.size());
  for (ByteReader in(bytes, "a protobuf message"); in.remaining() > 0;) {
    const size_t start = in.position();
    const uint64_t tag = read_varint(in);
    Field field{.number = tag >> 3U};
    switch (tag & 7U) {
      case kVarint: field.value = read_varint(in); break;
      case kFixed64: field.value = in.read<uint64_t>(); break;
      case kBytes: field.bytes = in.take(read_varint(in)); break;
      case kFixed32: field.value = in.read<uint32_t>(); break;
      default:
        fail(ErrorKind::corrupt, "it is damaged: a protobuf field has the type {}", tag & 7U);
    }
    field.stored = in.since(start);
    fields_.push_back(field);
    limits::kTensors.check(fields_.size());
  }
}

Field Message::field(uint64_t number) const {
  Field last;
  for (const Field& field : fields_) {
    if (field.number == number) last = field;
  }
  return last;
}

std::vector<Message> Message::messages(uint64_t number) const {
  std::vector<Message> found;
  for (const Field& field : fields_) {
    if (field.number == number) found.emplace_back(field.bytes);
  }
  return found;
}

void put_number(std::string& out, uint64_t number, uint64_t value) {
  put_varint(out, (number << 3U) | kVarint);
  put_varint(out, value);
}

void put_fixed32(std::string& out, uint64_t number, uint32_t value) {
  put_varint(out, (number << 3U) | kFixed32);
  put<uint32_t>(out, value);
}

void put_bytes(std::string& out, uint64_t number, std::string_view bytes) {
  put_varint(out, (number << 3U) | kBytes);
  put_varint(out, bytes.size());
  out += bytes;
}

}  // namespace ckavg::protobuf
