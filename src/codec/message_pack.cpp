#include "codec/message_pack.h"

#define MSGPACK_NO_BOOST
#include <msgpack/null_visitor.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "base/text.h"
#include "os/sparse_memory.h"

namespace ckavg::message_pack {
namespace {

struct StringStream {
  std::string bytes;
  void write(const char* data, size_t size) { bytes.append(data, size); }
};

template <typename Pack>
std::string encode(const Pack& pack) {
  StringStream stream;
  msgpack::packer packer(stream);
  pack(packer);
  return std::move(stream.bytes);
}

// The packer would turn 1.0 into the integer 1.
template <typename Bits>
std::string encode_real(char marker, Bits bits) {
  std::string bytes(reinterpret_cast<const char*>(&bits), sizeof bits);
  std::ranges::reverse(bytes);
  return marker + bytes;
}

// The library parses only what is in memory, but it never looks into a payload. So it is given an
// address range as large as the value, and this visitor reads each next header into that range just
// before the library needs it.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): msgpack calls a visitor by template.
class TreeBuilder : public msgpack::null_visitor {
 public:
  TreeBuilder(const Source& source, uint64_t offset, uint64_t size)
      : source_(source), offset_(offset), memory_(size) {}

  Node parse() && {
    load_up_to(kLongestHeader);
    const std::span<const char> bytes = memory_.bytes();
    size_t parsed = 0;
    if (!msgpack::parse(bytes.data(), bytes.size(), parsed, *this))
      fail(ErrorKind::corrupt,
           "its MessagePack data is truncated or damaged. Was its save cut short?");
    if (parsed != bytes.size())
      fail(ErrorKind::corrupt, "it has {} after its MessagePack data",
           count_of(bytes.size() - parsed, "byte"));
    return std::move(root_);
  }

  bool visit_nil() {
    return add({.header = encode([](auto& p) { p.pack_nil(); })});
  }
  bool visit_boolean(bool value) {
    return add({.header = encode([&](auto& p) { value ? p.pack_true() : p.pack_false(); })});
  }
  bool visit_positive_integer(uint64_t value) {
    Node node{.header = packed(value)};
    if (std::in_range<int64_t>(value)) node.integer = static_cast<int64_t>(value);
    return add(std::move(node));
  }
  bool visit_negative_integer(int64_t value) {
    return add({.header = encode([&](auto& p) { p.pack_int64(value); }), .integer = value});
  }
  bool visit_float32(float value) {
    return add({.header = encode_real('\xca', std::bit_cast<uint32_t>(value)), .real = value});
  }
  bool visit_float64(double value) {
    return add({.header = encode_real('\xcb', std::bit_cast<uint64_t>(value)), .real = value});
  }
  bool visit_str(const char* text, uint32_t size) {
    text_bytes_.spend(size);
    if (size > 0) load_up_to(position_of(text) + size);
    Node node{.kind = Node::Kind::text, .text = size > 0 ? std::string(text, size) : ""};
    node.header = packed(node.text);
    return add(std::move(node), size > 0 ? text + size : nullptr);
  }
  bool visit_bin(const char* payload, uint32_t size) {
    return add({.kind = Node::Kind::binary,
                .header = binary_header(size),
                .payload_offset = offset_ + (size > 0 ? position_of(payload) : 0),
                .payload_size = size},
               size > 0 ? payload + size : nullptr);
  }
  // The library counts the byte of the type as the first of the payload.
  bool visit_ext(const char* payload, uint32_t size) {
    if (size == 0) return false;
    const auto type = static_cast<int8_t>(*payload);
    return add({.kind = Node::Kind::extension,
                .header = extension_header(size - 1, type),
                .payload_offset = offset_ + position_of(payload) + 1,
                .payload_size = size - 1,
                .extension_type = type},
               payload + size);
  }
  bool start_array(uint32_t items) {
    return open({.kind = Node::Kind::list, .header = list_header(items)});
  }
  bool start_map(uint32_t pairs) {
    return open({.kind = Node::Kind::map, .header = map_header(pairs)});
  }
  bool end_array() { return close(); }
  bool end_map() { return close(); }

 private:
  // A number of 8 bytes, with its marker.
  static constexpr uint64_t kLongestHeader = 9;

  [[nodiscard]] uint64_t position_of(const char* byte) const {
    return static_cast<uint64_t>(byte - memory_.bytes().data());
  }

  void load_up_to(uint64_t end) {
    if (end <= loaded_) return;
    // One read usually has the next few keys, and the header of the array that follows them.
    const uint64_t least = source_.is_slow() ? uint64_t{64} << 10U : 512;
    end = std::min(std::max(end, loaded_ + least), memory_.bytes().size());
    if (end > loaded_) source_.read(offset_ + loaded_, memory_.claim(loaded_, end - loaded_));
    loaded_ = end;
  }

  // `end` is where the node ends, if the library has shown that. Otherwise the node is all header.
  void prepare_next(const char* end) {
    values_.spend(1);
    furthest_ = end != nullptr ? position_of(end) : furthest_ + kLongestHeader;
    if (end != nullptr) {
      loaded_ = std::max(loaded_, furthest_);
      memory_.discard_before(furthest_);
    }
    load_up_to(furthest_ + kLongestHeader);
  }

  void attach(Node node) {
    if (open_.empty()) {
      root_ = std::move(node);
    } else {
      open_.back().children.push_back(std::move(node));
    }
  }

  bool add(Node node, const char* end = nullptr) {
    attach(std::move(node));
    prepare_next(end);
    return true;
  }

  bool open(Node container) {
    open_.push_back(std::move(container));
    limits::kTreeDepth.check(open_.size());
    prepare_next(nullptr);
    return true;
  }

  bool close() {
    Node container = std::move(open_.back());
    open_.pop_back();
    attach(std::move(container));
    return true;
  }

  const Source& source_;
  uint64_t offset_;
  SparseMemory memory_;
  uint64_t loaded_ = 0;  // All that the library may yet look at before this position is in memory.
  uint64_t furthest_ = 0;  // The library's position is at most this.
  Allowance values_{limits::kTensors};
  Allowance text_bytes_{limits::kIndexBytes};
  std::vector<Node> open_;
  Node root_;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace

Node read(const Source& source, uint64_t offset, uint64_t size) {
  source.check_range(offset, size);
  if (size == 0) fail(ErrorKind::corrupt, "its MessagePack data is empty");
  return TreeBuilder(source, offset, size).parse();
}

std::string map_header(size_t pairs) {
  return encode([&](auto& packer) { packer.pack_map(static_cast<uint32_t>(pairs)); });
}

std::string list_header(size_t items) {
  return encode([&](auto& packer) { packer.pack_array(static_cast<uint32_t>(items)); });
}

std::string binary_header(uint32_t size) {
  return encode([&](auto& packer) { packer.pack_bin(size); });
}

std::string extension_header(uint32_t size, int8_t type) {
  return encode([&](auto& packer) { packer.pack_ext(size, type); });
}

std::string packed(uint64_t number) {
  return encode([&](auto& packer) { packer.pack_uint64(number); });
}

std::string packed(std::string_view text) {
  return encode([&](auto& packer) { packer.pack_str(static_cast<uint32_t>(text.size())); })
      .append(text);
}

}  // namespace ckavg::message_pack
