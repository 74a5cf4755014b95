// Protocol Buffers' wire format: each field is a varint of (number << 3 | type), then its value.
// This is enough for the few messages that TensorFlow stores. The build thus needs neither protoc
// nor a second copy of the protobuf library beside LibTorch's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codec/bytes.h"

namespace ckavg::protobuf {

uint64_t read_varint(ByteReader& in);
void put_varint(std::string& out, uint64_t value);

struct Field {
  uint64_t number = 0;
  uint64_t value = 0;       ///< The value of a numeric field.
  std::string_view bytes;   ///< The value of a string or nested message.
  std::string_view stored;  ///< The whole encoded field, tag included, for copying.
};

/// A parsed message. The fields are views into `bytes`, which must outlive the message.
class Message {
 public:
  explicit Message(std::string_view bytes);

  [[nodiscard]] const std::vector<Field>& fields() const { return fields_; }

  /// Returns the last field with this number. If there is none, the result is 0 or empty.
  [[nodiscard]] Field field(uint64_t number) const;
  [[nodiscard]] std::vector<Message> messages(uint64_t number) const;

 private:
  std::vector<Field> fields_;
};

void put_number(std::string& out, uint64_t number, uint64_t value);
void put_fixed32(std::string& out, uint64_t number, uint32_t value);
void put_bytes(std::string& out, uint64_t number, std::string_view bytes);

}  // namespace ckavg::protobuf
