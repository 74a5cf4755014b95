// Protocol Buffers' wire format: each field is a varint of (number << 3 | type), then its value.
// The few messages that TensorFlow stores are read with this, which spares the build protoc and a
// second copy of the library beside LibTorch's.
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
  uint64_t value = 0;       ///< If it is a number.
  std::string_view bytes;   ///< If it is text or a message.
  std::string_view stored;  ///< All of it, for copying.
};

/// Views into `bytes`, which must outlive it.
class Message {
 public:
  explicit Message(std::string_view bytes);

  [[nodiscard]] const std::vector<Field>& fields() const { return fields_; }

  /// An absent field is 0 or empty.
  [[nodiscard]] Field field(uint64_t number) const;
  [[nodiscard]] std::vector<Message> messages(uint64_t number) const;

 private:
  std::vector<Field> fields_;
};

void put_number(std::string& out, uint64_t number, uint64_t value);
void put_fixed32(std::string& out, uint64_t number, uint32_t value);
void put_bytes(std::string& out, uint64_t number, std::string_view bytes);

}  // namespace ckavg::protobuf
