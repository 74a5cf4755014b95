#include "codec/hdf5.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "codec/bytes.h"

namespace ckavg::hdf5 {
namespace {

constexpr std::string_view kWhat = "an HDF5 structure";

enum class Type : uint16_t {  // NOLINT(performance-enum-size): as it is stored.
  dataspace = 0x01,
  link_info = 0x02,
  datatype = 0x03,
  external_files = 0x07,
  layout = 0x08,
  attribute = 0x0c,
  continuation = 0x10,
  symbol_table = 0x11,
};

struct Message {
  uint64_t offset;  // In the file.
  std::string bytes;
};
using Messages = std::multimap<Type, Message>;

[[noreturn]] void refuse(std::string_view what) {
  fail(ErrorKind::unsupported,
       "{}, which ckavg does not read. Save the weights again with Keras, or with h5py's defaults",
       what);
}

[[noreturn]] void fail_as_damaged(std::string_view what) {
  fail(ErrorKind::corrupt, "the HDF5 file is damaged: {}", what);
}

const Message& only(const Messages& messages, Type type) {
  if (messages.count(type) != 1) fail_as_damaged("a dataset is not fully described");
  return messages.find(type)->second;
}

// Returns nullopt for a null dataspace, which means that the dataset has no value at all.
std::optional<std::vector<uint64_t>> read_shape(const Message& dataspace) {
  ByteReader in(dataspace.bytes, kWhat);
  const auto version = in.read<uint8_t>();
  std::vector<uint64_t> shape(in.read<uint8_t>());
  in.take(1);
  constexpr uint8_t kNull = 2;
  if (in.read<uint8_t>() == kNull && version > 1) return std::nullopt;
  if (version == 1) in.take(4);
  for (uint64_t& size : shape) size = in.read<uint64_t>();
  return shape;
}

// Keras stores bfloat16 as two opaque bytes. Only those datasets get an attribute named "dtype".
bool has_dtype_attribute(const Messages& messages) {
  const auto [first, last] = messages.equal_range(Type::attribute);
  return std::any_of(first, last, [](const auto& item) {
    const std::string& bytes = item.second.bytes;
    return bytes.size() > 14 && bytes.compare(8, 6, "dtype", 6) == 0;
  });
}

// Returns the value for `Dataset::dtype`, or nullopt for text, which is never a weight.
std::optional<std::string> read_dtype(const Messages& messages) {
  enum Class : uint8_t { integer, floating, string = 3, opaque = 5, enumerated = 8, variable };
  ByteReader in(only(messages, Type::datatype).bytes, kWhat);
  const unsigned kind = in.read<uint8_t>() & 0x0fU;
  const auto flags = in.read<uint8_t>();
  in.take(2);
  const uint64_t bits = uint64_t{8} * in.read<uint32_t>();
  if (kind == string || kind == variable) return std::nullopt;
  if (kind == opaque && bits == 16 && has_dtype_attribute(messages)) return "bfloat16";
  if (kind == enumerated && bits == 8) return "bool";

  const bool is_big_endian = (flags & 0x01U) != 0;
  if (kind > floating || is_big_endian) return "";
  const bool fills_its_bytes = in.read<uint16_t>() == 0 && in.read<uint16_t>() == bits;
  if (!fills_its_bytes) return "";
  if (kind == integer) return fmt::format("{}int{}", (flags & 0x08U) != 0 ? "" : "u", bits);
  in.take(1);
  const auto exponent_bits = in.read<uint8_t>();
  if (bits == 16 && exponent_bits == 8) return "bfloat16";
  const bool is_ieee = (bits == 16 && exponent_bits == 5) || (bits == 32 && exponent_bits == 8) ||
                       (bits == 64 && exponent_bits == 11);
  return is_ieee ? fmt::format("float{}", bits) : "";
}

void read_place(const Messages& messages, Dataset& dataset) {
  enum Class : uint8_t { compact, contiguous };
  const Message& layout = only(messages, Type::layout);
  ByteReader in(layout.bytes, kWhat);
  const auto version = in.read<uint8_t>();
  const auto kind = in.read<uint8_t>();
  if (version < 3 || kind > contiguous || messages.contains(Type::external_files)) {
    refuse(quote(dataset.name) + " is stored in chunks, compressed or in another file");
  }
  if (kind == compact) {
    dataset.size = in.take(in.read<uint16_t>()).size();
    dataset.offset = layout.offset + 4;
    return;
  }
  dataset.offset = in.read<uint64_t>();
  dataset.size = in.read<uint64_t>();
  if (dataset.size == 0) dataset.offset = 0;
}

class FileReader {
 public:
  explicit FileReader(const Record& file) : file_(file) {}

  File run() && {
    const std::string superblock = read(0, 100);
    ByteReader in(superblock, kWhat);
    if (in.take(kMagic.size()) != kMagic) fail(ErrorKind::corrupt, "it is not an HDF5 file");
    const auto version = in.read<uint8_t>();
    in.take(4);
    if (version > 1 || in.take(2) != "\x08\x08") refuse("it is HDF5 of a newer kind");
    in.take(version == 0 ? 9 : 13);
    if (in.read<uint64_t>() != 0) refuse("it is HDF5 with a block of user data");
    in.take(8);  // Free space.
    found_.size = in.read<uint64_t>();
    check_range(0, found_.size);
    in.take(16);  // A driver's data, and the root's name.
    visit(in.read<uint64_t>(), "", 0);
    return std::move(found_);
  }

 private:
  void check_range(uint64_t offset, uint64_t count) const {
    if (offset <= file_.size && count <= file_.size - offset) return;
    fail(ErrorKind::corrupt,
         "the HDF5 file is truncated or damaged: it has {}, but {} more should start at byte {}",
         count_of(file_.size, "byte"), count, offset);
  }

  // HDF5's structures are small and lie close together, so reads go through a cache of pages.
  std::string read(uint64_t offset, uint64_t count) {
    constexpr uint64_t kPage = 16384;
    constexpr size_t kMostPages = 64;
    check_range(offset, count);
    work_.spend(count + 64);
    std::string bytes;
    while (bytes.size() < count) {
      const uint64_t at = offset + bytes.size();
      const uint64_t start = at / kPage * kPage;
      if (pages_.size() > kMostPages) pages_.clear();
      std::string& page = pages_[start];
      if (page.empty()) {
        page = file_.source->read(file_.offset + start, std::min(kPage, file_.size - start));
      }
      bytes.append(page, at - start, count - bytes.size());
    }
    return bytes;
  }

  template <typename Number>
  Number number_at(uint64_t offset) {
    return ByteReader(read(offset, sizeof(Number)), kWhat).read<Number>();
  }

  Messages read_messages(uint64_t header) {
    if (number_at<uint8_t>(header) != 1) refuse("it is HDF5 of a newer kind");
    Messages messages;
    std::vector<std::pair<uint64_t, uint64_t>> blocks = {
        {header + 16, number_at<uint32_t>(header + 8)}};
    std::set<uint64_t> seen;
    while (!blocks.empty()) {
      const auto [start, size] = blocks.back();
      blocks.pop_back();
      if (!seen.insert(start).second) fail_as_damaged("an object's header is a loop");
      const std::string block = read(start, size);
      for (ByteReader in(block, kWhat); in.remaining() >= 8;) {
        const auto type = in.read<Type>();
        const auto length = in.read<uint16_t>();
        const bool is_elsewhere = (in.read<uint32_t>() & 0x02U) != 0;
        Message message{start + in.position(), std::string(in.take(length))};
        work_.spend(sizeof message);
        if (is_elsewhere && type != Type::attribute) refuse("a dataset has a type that is shared");
        if (type == Type::continuation) {
          ByteReader place(message.bytes, kWhat);
          const auto offset = place.read<uint64_t>();
          blocks.emplace_back(offset, place.read<uint64_t>());
        }
        messages.emplace(type, std::move(message));
      }
    }
    return messages;
  }

  void visit(uint64_t header, const std::string& name, size_t depth) {
    limits::kNesting.check(depth);
    work_.spend(name.size());
    const Messages messages = read_messages(header);
    if (messages.contains(Type::link_info)) refuse("it is HDF5 of a newer kind");
    if (messages.contains(Type::layout)) add_dataset(messages, name);
    // A group that is linked under a second name, or that contains itself, is listed only once.
    if (!messages.contains(Type::symbol_table) || !groups_.insert(header).second) return;

    ByteReader in(only(messages, Type::symbol_table).bytes, kWhat);
    const auto tree = in.read<uint64_t>();
    const auto heap = in.read<uint64_t>();
    if (read(heap, 4) != "HEAP") fail_as_damaged("a group has no heap of names");
    const std::string names = read(number_at<uint64_t>(heap + 24), number_at<uint64_t>(heap + 8));
    for (const auto& [name_offset, member] : members_of(tree)) {
      if (name_offset >= names.size()) fail_as_damaged("a name lies outside its heap");
      const std::string own = names.c_str() + name_offset;
      visit(member, name.empty() ? own : name + '/' + own, depth + 1);
    }
  }

  // Walks a group's B-tree. Returns, for each member, the offset of the name in the group's heap
  // and the address of the object header.
  std::vector<std::pair<uint64_t, uint64_t>> members_of(uint64_t tree) {
    constexpr uint32_t kSoftLink = 2;
    std::vector<std::pair<uint64_t, uint64_t>> members;
    for (std::vector<uint64_t> pending = {tree}; !pending.empty();) {
      const uint64_t node = pending.back();
      pending.pop_back();
      const std::string magic = read(node, 4);
      if (!is_one_of(magic, {"TREE", "SNOD"}) || !nodes_.insert(node).second) {
        fail_as_damaged("a group's list of members is broken");
      }
      const uint64_t count = number_at<uint16_t>(node + 6);
      for (uint64_t i = count; magic == "TREE" && i-- > 0;) {
        pending.push_back(number_at<uint64_t>(node + 32 + (16 * i)));
      }
      for (uint64_t i = 0; magic == "SNOD" && i < count; ++i) {
        const uint64_t entry = node + 8 + (40 * i);
        if (number_at<uint32_t>(entry + 16) == kSoftLink) continue;
        members.emplace_back(number_at<uint64_t>(entry), number_at<uint64_t>(entry + 8));
      }
    }
    return members;
  }

  void add_dataset(const Messages& messages, const std::string& name) {
    const std::optional<std::string> dtype = read_dtype(messages);
    const auto shape = read_shape(only(messages, Type::dataspace));
    if (!dtype || !shape) return;
    Dataset dataset{.name = name, .dtype = *dtype, .shape = *shape};
    read_place(messages, dataset);
    if (dataset.offset > found_.size || dataset.size > found_.size - dataset.offset) {
      fail_as_damaged(quote(name) + " was never written, or lies outside the file");
    }
    found_.datasets.push_back(std::move(dataset));
  }

  const Record& file_;
  File found_;
  Allowance work_{limits::kIndexBytes};
  std::map<uint64_t, std::string> pages_;
  std::set<uint64_t> groups_;
  std::set<uint64_t> nodes_;
};

}  // namespace

File read(const Record& file) { return FileReader(file).run(); }

}  // namespace ckavg::hdf5
