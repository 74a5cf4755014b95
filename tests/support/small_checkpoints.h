// Checkpoints of a few numbers, for tests of what is chosen and planned.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

inline std::string bytes_of(const std::vector<float>& values) {
  std::string bytes;
  for (const float value : values) put<float>(bytes, value);
  return bytes;
}

/// A safetensors file of one weight. `stored` is a JSON object of text, such as {"step": "5"}.
inline std::string checkpoint_bytes(float weight, const std::string& stored = "{}") {
  const std::string header =
      R"({"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"__metadata__":)" + stored + "}";
  std::string bytes;
  put<uint64_t>(bytes, header.size());
  return bytes + header + bytes_of({weight, weight});
}

/// The weight of such a file, or of an average of them.
inline float weight_in(const std::string& bytes) {
  float weight = 0;
  bytes.copy(reinterpret_cast<char*>(&weight), sizeof weight, bytes.size() - sizeof weight);
  return weight;
}

/// Held in memory. Each dot of a name leads into a mapping, as in a pickle of nested dicts.
class SmallCheckpoint final : public Checkpoint {
 public:
  explicit SmallCheckpoint(const std::string& state = "{}") : Checkpoint("input", kFormat) {
    metadata.state = std::make_shared<const Json>(Json::parse(state));
  }

  /// The dtype must be of four bytes. Its numbers are the bits of `values`.
  void add(const std::string& name, const std::vector<float>& values, DType dtype = DType::float32,
           Shape shape = {}) {
    if (shape.empty()) shape = {values.size()};
    const RecordPtr record = whole_record(source_from_bytes(name, bytes_of(values)));
    TensorPath segments = {{Segment::Kind::mapping, 0}};
    for (size_t end = name.find('.'); end != std::string::npos; end = name.find('.', end + 1)) {
      segments.push_back({Segment::Kind::mapping, end});
    }
    entries.push_back(
        {.name = name,
         .data = Tensor(name, dtype, shape, {Piece::packed(record, Box::whole(shape))}),
         .path = segments});
  }

  [[nodiscard]] Layout lay_out(const Changes& /*changes*/) const override {
    throw std::logic_error("it is only for planning");
  }

 private:
  static constexpr Format kFormat = {.name = "small"};
};

inline std::vector<std::string> warning_codes(const Diagnostics& diagnostics) {
  std::vector<std::string> codes;
  for (const Diagnostic& diagnostic : diagnostics) {
    if (diagnostic.severity == Severity::warning) codes.push_back(diagnostic.code);
  }
  return codes;
}

}  // namespace ckavg
