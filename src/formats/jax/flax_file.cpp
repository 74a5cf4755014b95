// flax.serialization's file is nested MessagePack maps, with no magic number and no checksum.
//
//   an array          extension 1, whose payload is the list [shape, dtype's name, elements]
//   a NumPy scalar    extension 3, in the same form
//   over 1 GiB        {"__msgpack_chunked_array__": true, "shape": {"0": 3, "1": 4},
//                      "chunks": {"0": ARRAY, "1": ARRAY}}, whose chunks are flat pieces in order

#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "codec/message_pack.h"
#include "formats/jax/drivers.h"
#include "formats/jax/pytree.h"
#include "store/fetch.h"

namespace ckavg::jax {
namespace {

using message_pack::Node;

constexpr Format kFlaxFormat = {.name = "flax", .suffix = ".msgpack", .keeps_integers = true};

bool is_array(const Node& node) {
  return node.kind == Node::Kind::extension &&
         (node.extension_type == 1 || node.extension_type == 3);
}

// Calls `visit` with the key and the value of each member of a map, or of each item of a list.
template <typename Visit>
void for_each_member(const Node& node, const Visit& visit) {
  const bool is_map = node.kind == Node::Kind::map;
  for (size_t i = 0; i < node.children.size(); i += is_map ? 2 : 1) {
    const Node& first = node.children[i];
    if (!is_map) {
      visit(std::to_string(i), first);
    } else {
      visit(first.integer ? std::to_string(*first.integer) : first.text, node.children[i + 1]);
    }
  }
}

const Node* find_member(const Node& node, std::string_view wanted) {
  const Node* found = nullptr;
  for_each_member(node, [&](const std::string& key, const Node& value) {
    found = key == wanted ? &value : found;
  });
  return found;
}

// Returns the members "0", "1" and so on of the member `key`, which is how Flax stores a tuple.
std::vector<const Node*> tuple_at(const Node& node, std::string_view key) {
  const Node* tuple = find_member(node, key);
  if (tuple == nullptr) fail(ErrorKind::corrupt, "a chunked array has no {}", key);
  std::map<std::optional<int64_t>, const Node*> by_index;
  for_each_member(*tuple, [&](const std::string& index, const Node& item) {
    by_index[parse_integer(index)] = &item;
  });
  std::vector<const Node*> items;
  for (const auto& [index, item] : by_index) {
    if (index != std::ssize(items))
      fail(ErrorKind::corrupt, "a chunked array lacks a part of its {}", key);
    items.push_back(item);
  }
  return items;
}

uint64_t extent_in(const Node& node) {
  if (!(node.integer >= 0)) fail(ErrorKind::corrupt, "an array has an impossible shape");
  return static_cast<uint64_t>(node.integer.value_or(0));
}

// The payload of one extension.
struct PackedArray {
  Shape shape;
  std::string dtype;
  RecordPtr elements;
};

PackedArray unpack_array(const SourcePtr& file, const Node& extension, const std::string& name) {
  const auto reject = [&] {
    fail(ErrorKind::corrupt, "{} is not stored as an array", quote(name));
  };
  if (!is_array(extension)) reject();
  const Node list = message_pack::read(*file, extension.payload_offset, extension.payload_size);
  if (list.kind != Node::Kind::list || list.children.size() != 3 ||
      list.children[0].kind != Node::Kind::list || list.children[2].kind != Node::Kind::binary)
    reject();
  const Node& elements = list.children[2];
  PackedArray array{.dtype = list.children[1].text,
                    .elements = std::make_shared<Record>(
                        Record{file, name, elements.payload_offset, elements.payload_size})};
  limits::kRank.check(list.children[0].children.size());
  for (const Node& size : list.children[0].children) array.shape.push_back(extent_in(size));
  const std::optional<DType> dtype = dtype_named(array.dtype);
  if (dtype && checked_multiply(volume(array.shape), size_of(*dtype)) != elements.payload_size)
    reject();
  return array;
}

// These stand in for arrays that are stored in other files.
void refuse_if_placeholder(const Node& node, const KeyPath& keys) {
  const bool is_spec =
      node.kind == Node::Kind::map && find_member(node, "driver") && find_member(node, "kvstore");
  if (!is_spec && !node.text.starts_with("PLACEHOLDER://") &&
      !node.text.starts_with("//GDAPlaceholder:"))
    return;
  fail(ErrorKind::unsupported,
       "it keeps {} in another file, as T5X, older releases of Orbax and Flax's saves from several "
       "hosts do. Restore it, and save it again with Orbax",
       quote(join(keys, ".")));
}

// Collects the bytes of the output. Small bytes between two ranges become one range.
class FileBuilder {
 public:
  void add(std::string_view bytes) { pending_ += bytes; }

  void add(Content content) {
    flush();
    append(std::move(content));
  }

  OutputFile finish() && {
    flush();
    return std::move(file_);
  }

 private:
  void flush() {
    if (!pending_.empty())
      append(whole_record(source_from_bytes("the output", std::exchange(pending_, ""))));
  }

  void append(Content content) {
    const uint64_t offset = std::exchange(file_.size, checked_add(file_.size, size_of(content)));
    file_.ranges.push_back({offset, std::move(content)});
  }

  std::string pending_;
  OutputFile file_;
};

class FlaxFile final : public TreeCheckpoint {
 public:
  explicit FlaxFile(const SourcePtr& file)
      : TreeCheckpoint(file->label(), kFlaxFormat),
        file_(file),
        root_(message_pack::read(*file, 0, file->size())) {
    KeyPath keys;
    find_leaves(root_, keys);
    places_ = place_leaves(leaf_keys_);
    std::vector<Span> headers;
    for (const Node* leaf : leaves_)
      headers.push_back({file.get(), leaf->payload_offset,
                         std::min<uint64_t>(leaf->payload_size, uint64_t{64} << 10U)});
    const Fetch fetch(std::move(headers));
    for (size_t i = 0; i < leaves_.size(); ++i)
      entries.push_back(entry_at(places_[i], describe(i)));
    metadata = {.state = std::make_shared<const Json>(numbers_and_text(root_, 3)),
                .format = format.name,
                .has_room_for_provenance = false};
    files = {path};
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Edits edits{.values = changes.values};
    for (size_t i = 0; changes.drop_optimizer && i < leaves_.size(); ++i) {
      const size_t depth = places_[i].optimizer_depth;
      if (depth > 0)
        edits.dropped.insert(join(
            {leaf_keys_[i].begin(), leaf_keys_[i].begin() + static_cast<ptrdiff_t>(depth)}, "."));
    }
    if (changes.drop_optimizer)
      edits.dropped.insert(changes.optimizer_keys.begin(), changes.optimizer_keys.end());
    FileBuilder out;
    write(root_, "", edits, out);
    return Layout::single(std::move(out).finish());
  }

 private:
  // One extension, which holds the elements of its leaf from the element `start` on.
  struct Part {
    size_t leaf;
    uint64_t start;
    PackedArray array;
  };

  struct Edits {
    std::span<const ValuePtr> values;
    std::unordered_set<std::string> dropped;  // The names of whole subtrees.
  };

  void find_leaves(const Node& node, KeyPath& keys) {
    refuse_if_placeholder(node, keys);
    if (is_array(node) || find_member(node, "__msgpack_chunked_array__") != nullptr) {
      for (const std::string& key : keys) naming_.spend(key.size() + sizeof(std::string));
      leaves_.push_back(&node);
      leaf_keys_.push_back(keys);
      return;
    }
    for_each_member(node, [&](const std::string& key, const Node& value) {
      keys.push_back(key);
      find_leaves(value, keys);
      keys.pop_back();
    });
  }

  std::variant<Tensor, Opaque> describe(size_t leaf) {
    const Node& node = *leaves_[leaf];
    const std::string& name = places_[leaf].name;
    std::vector<const Part*> parts;
    uint64_t count = 0;
    for (const Node* chunk : is_array(node) ? std::vector{&node} : tuple_at(node, "chunks")) {
      parts.push_back(&(parts_[chunk] = {leaf, count, unpack_array(file_, *chunk, name)}));
      count = checked_add(count, volume(parts.back()->array.shape));
    }
    Shape shape = is_array(node) ? parts.front()->array.shape : Shape();
    if (!is_array(node))
      std::ranges::transform(tuple_at(node, "shape"), std::back_inserter(shape),
                             [](const Node* size) { return extent_in(*size); });
    limits::kRank.check(shape.size());
    const auto differs = [&](const Part* part) {
      return part->array.dtype != parts.front()->array.dtype;
    };
    if (parts.empty() || count != volume(shape) || std::ranges::any_of(parts, differs))
      fail(ErrorKind::corrupt, "the chunks of {} do not make up its shape {}", quote(name),
           to_string(shape));

    const std::string& dtype_name = parts.front()->array.dtype;
    const std::optional<DType> dtype = dtype_named(dtype_name);
    if (!dtype) {
      Opaque opaque{"an array of " + printable(dtype_name), dtype_name + to_string(shape)};
      for (const Part* part : parts) opaque.parts.push_back(Tensor::bytes_of(part->array.elements));
      return opaque;
    }
    std::vector<Piece> pieces;
    for (const Part* part : parts) {
      for (uint64_t offset = 0;
           Box& box : boxes_of_run(shape, part->start, volume(part->array.shape))) {
        pieces.push_back(Piece::packed(part->array.elements, std::move(box)));
        pieces.back().offset = offset;
        offset += volume(pieces.back().box.extent) * size_of(*dtype);
      }
    }
    return Tensor(name, *dtype, shape, std::move(pieces));
  }

  // Returns the steps, scores and settings near the root, for the profiles to read.
  [[nodiscard]] Json numbers_and_text(const Node& node, int levels) const {
    if (node.integer) return *node.integer;
    if (node.real) return *node.real;
    if (node.kind == Node::Kind::text) return node.text;
    if (const auto part = parts_.find(&node); part != parts_.end())
      return scalar_in(part->second.array);
    if (node.kind != Node::Kind::map || levels == 0) return {};
    Json members = Json::object();
    for_each_member(node, [&](const std::string& key, const Node& value) {
      members[key] = numbers_and_text(value, levels - 1);
    });
    return members;
  }

  static Json scalar_in(const PackedArray& array) {
    if (!array.shape.empty() || !is_one_of(array.dtype, {"int32", "int64", "float32", "float64"}))
      return {};
    const std::string bytes = array.elements->read();
    ByteReader in(bytes, "a scalar");
    if (array.dtype == "int32") return in.read<int32_t>();
    if (array.dtype == "int64") return in.read<int64_t>();
    return array.dtype == "float32" ? in.read<float>() : in.read<double>();
  }

  void write(const Node& node, const std::string& prefix, const Edits& edits,
             FileBuilder& out) const {
    if (const auto part = parts_.find(&node);
        part != parts_.end() && edits.values[part->second.leaf]) {
      write_array(part->second, node.extension_type, edits.values[part->second.leaf], out);
      return;
    }
    if (node.kind != Node::Kind::map) out.add(node.header);
    if (node.payload_size > 0)
      out.add(
          std::make_shared<Record>(Record{file_, prefix, node.payload_offset, node.payload_size}));
    // A list keeps all its items, since leaving one out would shift the others.
    std::vector<std::pair<const Node*, std::string>> kept;
    for_each_member(node, [&](const std::string& key, const Node& value) {
      const std::string name = edits.dropped.empty() ? "" : prefix + key;
      if (node.kind == Node::Kind::list || !edits.dropped.contains(name))
        kept.emplace_back(&value, name + '.');
    });
    if (node.kind == Node::Kind::map) out.add(message_pack::map_header(kept.size()));
    for (const auto& [value, inner_prefix] : kept) {
      if (node.kind == Node::Kind::map)
        write(*(value - 1), inner_prefix, edits, out);  // The value's key.
      write(*value, inner_prefix, edits, out);
    }
  }

  static void write_array(const Part& part, int8_t type, const ValuePtr& value, FileBuilder& out) {
    const uint64_t count = volume(part.array.shape);
    const uint64_t size = count * size_of(value->dtype);
    constexpr uint64_t kLargest = std::numeric_limits<uint32_t>::max() - 1024;
    if (size > kLargest || !dtype_named(name_of(value->dtype))) {
      fail(ErrorKind::unsupported, "Flax's file cannot hold {} as {}. Add --format safetensors",
           quote(value->name), name_of(value->dtype));
    }
    std::string header =
        message_pack::list_header(3) + message_pack::list_header(part.array.shape.size());
    for (const uint64_t extent : part.array.shape) header += message_pack::packed(extent);
    header += message_pack::packed(name_of(value->dtype)) +
              message_pack::binary_header(static_cast<uint32_t>(size));
    out.add(message_pack::extension_header(static_cast<uint32_t>(header.size() + size), type) +
            header);
    for (Box& box : boxes_of_run(value->shape, part.start, count))
      out.add(Elements{value, std::move(box), row_major(value->shape.size())});
  }

  SourcePtr file_;
  Node root_;
  Allowance naming_{limits::kNamingWork};

  // These three have one item for each entry.
  std::vector<const Node*> leaves_;
  std::vector<KeyPath> leaf_keys_;
  std::vector<LeafPlace> places_;

  std::unordered_map<const Node*, Part> parts_;
};

// The file starts with the count of a map, and then with that map's first key, which is short text.
bool recognises_flax(const Probe& probe) {
  const std::string_view head = probe.head;
  const auto byte = [&](size_t i) -> size_t {
    return i < head.size() ? static_cast<uint8_t>(head[i]) : 0;
  };
  size_t key = byte(0) > 0x80 && byte(0) <= 0x8f ? 1 : 0;
  if (byte(0) == 0xde || byte(0) == 0xdf) key = byte(0) == 0xde ? 3 : 5;
  const bool is_short = byte(key) > 0xa0 && byte(key) <= 0xbf;
  if (key == 0 || (!is_short && byte(key) != 0xd9)) return false;
  const size_t start = key + (is_short ? 1 : 2);
  const size_t size = is_short ? byte(key) - 0xa0 : byte(key + 1);
  return size > 0 && start + size < head.size() &&
         std::ranges::none_of(
             head.substr(start, size), [](char c) { return static_cast<uint8_t>(c) < ' '; });
}

CheckpointPtr open_flax(const Probe& probe, Scope /*scope*/) {
  return in_file(probe.file->label(), [&] { return std::make_shared<FlaxFile>(probe.file); });
}

}  // namespace

const Driver kFlax = {.recognises = recognises_flax, .open = open_flax};

}  // namespace ckavg::jax
