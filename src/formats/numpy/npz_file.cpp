#include "formats/numpy/npz_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "codec/zip.h"
#include "formats/zip_output.h"
#include "model/weight_keys.h"
#include "store/fetch.h"

namespace ckavg::numpy {
namespace {

constexpr Format kFormat = {.name = "npz", .suffix = ".npz", .keeps_integers = true};
constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::string_view kSuffix = ".npy";

// MLX and ml_dtypes write bfloat16 as two raw bytes.
constexpr auto kDescriptions = std::to_array<std::pair<std::string_view, DType>>({
    {"<f8", DType::float64},
    {"<f4", DType::float32},
    {"<f2", DType::float16},
    {"<V2", DType::bfloat16},
    {"|V2", DType::bfloat16},
    {"<c16", DType::complex128},
    {"<c8", DType::complex64},
    {"<i8", DType::int64},
    {"<i4", DType::int32},
    {"<i2", DType::int16},
    {"|i1", DType::int8},
    {"<i1", DType::int8},
    {"<u8", DType::uint64},
    {"<u4", DType::uint32},
    {"<u2", DType::uint16},
    {"|u1", DType::uint8},
    {"<u1", DType::uint8},
    {"|b1", DType::boolean},
});

struct Header {
  uint64_t size = 0;  // In bytes, including the magic string.
  std::string description;
  bool is_fortran = false;
  Shape shape;

  [[nodiscard]] AxisOrder order() const {
    AxisOrder axes = row_major(shape.size());
    if (is_fortran) std::ranges::reverse(axes);
    return axes;
  }
};

Header read_header(const Record& member) {
  const auto read = [&](uint64_t offset, uint64_t count) {
    if (offset + count > member.size) throw EndOfBytes(quote(member.name));
    return member.source->read(member.offset + offset, count);
  };
  const std::string start = read(0, 12);
  ByteReader in(start, "a NumPy header");
  if (in.take(kMagic.size()) != kMagic) {
    fail(ErrorKind::corrupt, "{} does not start as a NumPy array", quote(member.name));
  }
  const bool is_short = in.take(2).front() == 1;
  const uint64_t length = is_short ? in.read<uint16_t>() : in.read<uint32_t>();
  limits::kArrayHeader.check(length);
  const std::string text = trimmed(read(in.position(), length));
  Header header{.size = in.position() + length};

  static const Pattern fields(
      R"(\{'descr': ?'([^']{1,20})', ?'fortran_order': ?(True|False), ?'shape': ?\(([\d, L]*)\),? ?\})");
  // A header that does not match describes a structured array, which is never a weight.
  const auto groups = text.size() < 2000 ? fields.match(text) : std::nullopt;
  if (!groups) return header;
  header.description = groups->at(0);
  header.is_fortran = groups->at(1) == "True";
  for (std::string size : split(groups->at(2), ',')) {
    std::erase_if(size, [](char c) { return c == ' ' || c == 'L'; });  // Python 2 wrote "3L".
    if (size.empty()) continue;
    const std::optional<int64_t> number = parse_integer(size);
    if (!number) fail(ErrorKind::corrupt, "{} has an impossible shape", quote(member.name));
    header.shape.push_back(static_cast<uint64_t>(*number));
  }
  return header;
}

std::string header_for(const Header& old, DType dtype) {
  const auto* row =
      std::ranges::find(kDescriptions, dtype, &std::pair<std::string_view, DType>::second);
  if (row == kDescriptions.end()) {
    fail(ErrorKind::unsupported, "NumPy has no {}. Add --format safetensors", name_of(dtype));
  }
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}{}), }}",
                                 row->first, old.is_fortran ? "True" : "False",
                                 fmt::join(old.shape, ", "), old.shape.size() == 1 ? "," : "");
  constexpr size_t kBefore = 10;  // Bytes before the text. Padding aligns the elements to 64.
  text.resize(((kBefore + text.size()) / 64 * 64) + 63 - kBefore, ' ');
  std::string header = std::string(kMagic) + '\x01' + '\0';
  put<uint16_t>(header, text.size() + 1);
  return header + text + '\n';
}

Entry entry_for(const RecordPtr& member, const Header& header) {
  const std::string name = member->name.substr(0, member->name.size() - kSuffix.size());
  const auto* row = std::ranges::find(kDescriptions, header.description,
                                      &std::pair<std::string_view, DType>::first);
  if (row == kDescriptions.end()) {
    Entry entry{name, Opaque{.what = "an array of objects, text or big-endian numbers",
                             .parts = {Tensor::bytes_of(member)}}};
    const bool may_be_numbers = contains(header.description, "f") || header.description.empty() ||
                                header.description == "|O";
    if (!may_be_numbers) entry.role = Role::bookkeeping;
    return entry;
  }
  const Piece piece{member, header.size, Box::whole(header.shape),
                    packed_strides(header.shape, header.order())};
  Entry entry{name, Tensor(name, row->second, header.shape, {piece})};
  if (header.size + entry.bytes() != member->size) {
    fail(ErrorKind::corrupt, "{} has more bytes than its shape needs", quote(member->name));
  }
  // Marian keeps its settings as the bytes of "special:model.yml".
  if (name.starts_with("special:")) entry.role = Role::bookkeeping;
  const std::string key = name.substr(0, name.find_first_of("./"));
  if (is_optimizer_key(key)) {
    entry.role = Role::optimizer;
    entry.path = {{Segment::Kind::optimizer, key.size()}};
  }
  return entry;
}

// Returns the value of a zero-dimensional array, which is how np.savez stores a step or a score.
// Returns null for any other array.
Json scalar_in(const RecordPtr& member) {
  const Header header = read_header(*member);
  if (!header.shape.empty() || header.size >= member->size) return {};
  const std::string bytes =
      member->source->read(member->offset + header.size, member->size - header.size);
  ByteReader in(bytes, "a NumPy scalar");
  if (header.description == "<f8") return in.read<double>();
  if (header.description == "<f4") return in.read<float>();
  if (header.description == "<i8") return in.read<int64_t>();
  if (header.description == "<i4") return in.read<int32_t>();
  return {};
}

class NpzFile final : public Checkpoint {
 public:
  NpzFile(const SourcePtr& file, Scope scope) : Checkpoint(file->label(), kFormat) {
    zip::Reader zip(file, 0, file->size());
    Json state = Json::object();
    std::vector<Span> starts;
    for (const std::string_view name : zip.names()) {
      state[name.substr(0, name.rfind(kSuffix))] = nullptr;
      const RecordPtr record = zip.find(name);
      constexpr uint64_t kLargestScalar = 136;  // With its header.
      if (record->size <= kLargestScalar && name.ends_with(kSuffix) &&
          !contains(name.substr(0, name.rfind(kSuffix)), "."))
        state[name.substr(0, name.rfind(kSuffix))] = scalar_in(record);
      if (scope == Scope::metadata) continue;
      members_.push_back({record});
      starts.push_back(
          {record->source.get(), record->offset, std::min<uint64_t>(record->size, 256)});
    }
    const Fetch headers(std::move(starts));
    for (Member& member : members_) {
      if (!member.record->name.ends_with(kSuffix)) continue;
      member.header = read_header(*member.record);
      member.entry = entries.size();
      entries.push_back(entry_for(member.record, member.header));
    }
    metadata = {.state = std::make_shared<const Json>(std::move(state)),
                .provenance = provenance_in_comment(zip.comment()),
                .format = format.name};
    files = {path};
  }

  [[nodiscard]] bool knows_its_model() const override { return true; }
  [[nodiscard]] bool stores_ties() const override { return false; }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    std::vector<ZipMember> written;
    bool gains_bfloat16 = false;
    for (const auto& [record, header, entry] : members_) {
      if (entry && changes.drop_optimizer && entries[*entry].role == Role::optimizer) continue;
      const ValuePtr value = entry ? changes.values[*entry] : nullptr;
      if (!value) {
        written.push_back({record->name, {record}});
        continue;
      }
      gains_bfloat16 = gains_bfloat16 || (value->dtype == DType::bfloat16 &&
                                          entries[*entry].tensor()->dtype() != DType::bfloat16);
      const SourcePtr start = source_from_bytes("the output", header_for(header, value->dtype));
      written.push_back(
          {record->name,
           {whole_record(start), Elements{value, Box::whole(header.shape), header.order()}}});
    }
    Layout layout = Layout::single(lay_out_zip_members(written, changes.provenance));
    if (gains_bfloat16) {
      layout.diagnostics.add(Code::foreign_dtype,
                             "NumPy has no bfloat16, and will read those arrays as raw pairs of "
                             "bytes. MLX reads them as numbers. For other loaders, choose another "
                             "--dtype or add --format safetensors");
    }
    return layout;
  }

 private:
  struct Member {
    RecordPtr record;
    Header header;
    std::optional<size_t> entry;  // Empty if the member is not an array.
  };

  std::vector<Member> members_;
};

bool recognises(const Probe& probe) { return zip::first_name(probe.head).ends_with(kSuffix); }

CheckpointPtr open(const Probe& probe, Scope scope) {
  return in_file(probe.file->label(), [&] { return std::make_shared<NpzFile>(probe.file, scope); });
}

}  // namespace

const Driver kDriver = {.recognises = recognises, .open = open};

}  // namespace ckavg::numpy
