#include "formats/safetensors/safetensors_file.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::safetensors {
namespace {

constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kProvenanceKey = "ckavg";

using Annotations = std::map<std::string, std::string>;

// One tensor of a header.
struct Item {
  std::string name;
  std::string dtype;
  Shape shape;
  Content content;
};

uint64_t bits_of(const Item& item) {
  if (const auto dtype = find_dtype(&DTypeInfo::safetensors, item.dtype)) {
    return 8 * size_of(*dtype);
  }
  if (item.dtype == "F4") return 4;
  if (is_one_of(item.dtype, {"F6_E2M3", "F6_E3M2"})) return 6;
  fail(ErrorKind::unsupported, "{} has the unknown dtype {}", quote(item.name), quote(item.dtype));
}

const Record& record_of(const Item& item) { return *std::get<RecordPtr>(item.content); }

Shape read_sizes(const Json& fields, const std::string& name, std::string_view field) {
  const Json& sizes = at_path(fields, field);
  if (!sizes.is_array() || !std::ranges::all_of(sizes, &Json::is_number_unsigned)) {
    fail(ErrorKind::corrupt, "the {} of {} is not a list of sizes", field, quote(name));
  }
  return sizes.get<Shape>();
}

Item read_item(const SourcePtr& file, uint64_t data_start, const std::string& name,
               const Json& fields) {
  Item item{name, text_at(fields, "dtype").value_or(""), read_sizes(fields, name, "shape"), {}};
  const Shape span = read_sizes(fields, name, "data_offsets");
  const uint64_t bits = checked_multiply(volume(item.shape), bits_of(item));
  if (span.size() != 2 || bits % 8 != 0 || checked_add(span[0], bits / 8) != span[1]) {
    fail(ErrorKind::corrupt, "{} is {} {}, which does not fit its offsets {}", quote(name),
         item.dtype, to_string(item.shape), to_string(span));
  }
  item.content =
      std::make_shared<Record>(Record{file, name, checked_add(data_start, span[0]), bits / 8});
  return item;
}

// Sorts the items by offset, and checks that they fill the file exactly.
void check_tiling(const Source& file, uint64_t data_start, std::vector<Item>& items) {
  std::ranges::stable_sort(items, {}, [](const Item& item) {
    return std::pair(record_of(item).offset, record_of(item).size);
  });
  uint64_t end = data_start;
  for (const Item& item : items) {
    if (record_of(item).offset != end) {
      fail(ErrorKind::corrupt, "{} should start at byte {}, but starts at {}", quote(item.name),
           end, record_of(item).offset);
    }
    file.check_range(end, record_of(item).size);
    end += record_of(item).size;
  }
  if (end != file.size()) {
    fail(ErrorKind::corrupt, "it has {} after its last tensor",
         count_of(file.size() - end, "byte"));
  }
}

Item computed_item(const std::string& name, const ValuePtr& value) {
  std::string_view dtype = info(value->dtype).safetensors;
  Shape shape = value->shape;
  // torch counts pairs of 4-bit numbers, and safetensors counts the numbers.
  if (value->dtype == DType::float4_e2m1fn_x2 && !shape.empty()) {
    dtype = "F4";
    shape.back() *= 2;
  }
  if (dtype.empty()) {
    fail(ErrorKind::unsupported, "{} is {}, which safetensors cannot hold", quote(name),
         name_of(value->dtype));
  }
  if (name == kMetadataKey || parse_json(to_text(name)) != name) {
    fail(ErrorKind::unsupported, "safetensors cannot hold the name {}", quote(name));
  }
  return {name, std::string(dtype), shape, Elements::whole(value)};
}

OutputFile lay_out_items(std::vector<Item> items, Annotations annotations,
                         const std::string& provenance) {
  // kohya's tools and web UIs identify a model by these hashes of the weights. Averaging makes the
  // hashes wrong.
  for (const char* key : {"sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256"}) {
    annotations.erase(key);
  }
  annotations.erase(kProvenanceKey);
  // transformers accepts a file with no metadata, but not one whose metadata names no framework.
  if (annotations.empty()) annotations["format"] = "pt";
  if (!provenance.empty()) annotations[kProvenanceKey] = provenance;
  // Widest first, so that every tensor is aligned.
  std::ranges::stable_sort(items, std::greater(), bits_of);

  OutputFile file;
  std::string header = fmt::format("{{\"{}\":{}", kMetadataKey, to_text(annotations));
  for (const Item& item : items) {
    file.ranges.push_back({file.size, item.content});
    file.size = checked_add(file.size, size_of(item.content));
    const OrderedJson fields = {{"dtype", item.dtype},
                                {"shape", item.shape},
                                {"data_offsets", {file.ranges.back().offset, file.size}}};
    header += fmt::format(",{}:{}", to_text(item.name), to_text(fields));
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  if (header.size() > limits::kSafetensorsHeader.most) {
    fail(ErrorKind::unsupported, "{} tensors are too many for one safetensors file", items.size());
  }

  std::string start;
  put<uint64_t>(start, header.size());
  start += header;
  for (Range& range : file.ranges) range.offset += start.size();
  file.size += start.size();
  file.frame = [start](const OutputFile&, const Layout&) { return std::vector<Patch>{{0, start}}; };
  return file;
}

class SafetensorsFile final : public Checkpoint {
 public:
  explicit SafetensorsFile(const SourcePtr& file) : Checkpoint(file->label(), kFormat) {
    const auto header_size = ByteReader(file->read(0, 8), "the header").read<uint64_t>();
    limits::kSafetensorsHeader.check(header_size);
    const Json header = parse_json(file->read(8, header_size));
    for (const auto& [name, fields] : header.items()) {
      if (name != kMetadataKey) items_.push_back(read_item(file, 8 + header_size, name, fields));
    }
    check_tiling(*file, 8 + header_size, items_);
    for (const Item& item : items_) entries.push_back(entry_for(item));

    const Json& annotations = at_path(header, kMetadataKey);
    for (const auto& [key, value] : annotations.items()) {
      if (!annotations.is_object() || !value.is_string()) {
        fail(ErrorKind::corrupt, "its {} should map text to text", kMetadataKey);
      }
      annotations_[key] = value.get<std::string>();
    }
    metadata = {std::make_shared<const Json>(annotations),
                text_at(annotations, kProvenanceKey).value_or(""), format.name};
    files = {path};
  }

  [[nodiscard]] bool stores_ties() const override { return false; }

  [[nodiscard]] bool allows_new_shapes() const override { return true; }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    std::vector<Item> items = items_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (changes.values[i]) items[i] = computed_item(items[i].name, changes.values[i]);
    }
    std::erase_if(items, [&](const Item& item) { return changes.drops(item.name); });
    return Layout::single(lay_out_items(std::move(items), annotations_, changes.provenance));
  }

 private:
  static Entry entry_for(const Item& item) {
    const auto& record = std::get<RecordPtr>(item.content);
    if (const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors, item.dtype)) {
      return {item.name, Tensor(item.name, *dtype, item.shape,
                                {Piece::packed(record, Box::whole(item.shape))})};
    }
    return {item.name, Opaque{fmt::format("a tensor of packed {} codes", item.dtype),
                              item.dtype + to_string(item.shape),
                              {Tensor::bytes_of(record)}}};
  }

  std::vector<Item> items_;  // One for each entry.
  Annotations annotations_;
};

bool recognises(const Probe& probe) {
  const std::string_view head = probe.head;
  if (head.size() < 9) return false;
  const size_t start = head.find_first_not_of(" \t\r\n", 8);
  const auto header_size = ByteReader(head, "the header").read<uint64_t>();
  // In a text file, such as JSON, the first 8 bytes decode to a far larger number than any header's
  // size.
  return header_size >> 40U == 0 && start < std::min<uint64_t>(8 + header_size, head.size()) &&
         head[start] == '{';
}

CheckpointPtr open(const Probe& probe, Scope /*scope*/) {
  return in_file(probe.file->label(),
                 [&] { return std::make_shared<SafetensorsFile>(probe.file); });
}

}  // namespace

const Driver kDriver = {.recognises = recognises, .open = open};

OutputFile lay_out_weights(std::span<const NamedValue> weights, const std::string& provenance) {
  std::vector<Item> items;
  for (const auto& [name, value] : weights) items.push_back(computed_item(name, value));
  return lay_out_items(std::move(items), {}, provenance);
}

}  // namespace ckavg::safetensors
