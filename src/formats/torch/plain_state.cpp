#include "formats/torch/plain_state.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "codec/pickle_view.h"
#include "formats/torch/catalog.h"
#include "formats/torch/tensor_nodes.h"
#include "store/fetch.h"

namespace ckavg::pytorch {
namespace {

using pickle::Id;
using pickle::Kind;

class Converter {
 public:
  // If `wanted` is not null, scalar tensors are not read. Their byte ranges are appended to
  // `wanted` for prefetching.
  Converter(const pickle::Graph& graph, const Archive& archive, std::vector<Span>* wanted = nullptr)
      : graph_(graph), archive_(archive), wanted_(wanted) {}

  Json convert(Id id, size_t depth) {
    const pickle::Node& node = graph_[id];
    if (node.kind() == Kind::boolean) return node.number() != 0;
    if (node.kind() == Kind::integer) return node.number();
    if (node.is_text()) return node.text().substr(0, kLongestText);
    if (const std::optional<double> number = pickle::as_number(graph_, id)) return *number;
    if (is_tensor_node(graph_, id)) return scalar_value(id);
    if (depth == kDeepest || node.parts().size() + node.updates().size() > budget_) return {};
    work_.spend(node.updates().size());
    if (is_optimizer_state(graph_, id)) return {};

    std::vector<pickle::Member> members = pickle::items(graph_, id, work_);
    if (members.empty()) members = pickle::attributes(graph_, id, work_);
    // Of a pickled module, only the plain attributes are of use, such as the names of its classes.
    std::erase_if(members, [](const pickle::Member& member) {
      return is_one_of(member.name, {"_modules", "_parameters", "_buffers"});
    });
    if (members.size() > budget_) return {};
    budget_ -= members.size();

    Json converted;
    for (const pickle::Member& member : members) {
      // omegaconf keeps a container's items in _content and a leaf's value in _val.
      if (is_one_of(member.name, {"_content", "_val"})) return convert(member.value, depth + 1);
    }
    for (const pickle::Member& member : members) {
      const bool is_weights = depth == 0 && is_one_of(member.name, {"model", "state_dict"}) &&
                              graph_[member.value].kind() != Kind::new_object;
      Json value = is_weights ? Json() : convert(member.value, depth + 1);
      if (pickle::is_sequence(graph_, id)) {
        converted.push_back(std::move(value));
      } else if (!value.is_null() || depth == 0) {
        converted[member.name.substr(0, kLongestText)] = std::move(value);
      }
    }
    return converted;
  }

 private:
  static constexpr size_t kDeepest = 8;
  static constexpr size_t kLongestText = 500;

  [[nodiscard]] Json scalar_value(Id id) const {
    const std::optional<Tensor> tensor = decode_dense(graph_, archive_, id, "a scalar");
    if (!tensor || volume(tensor->shape()) != 1 || tensor->negated) return {};
    const Piece& piece = tensor->first_piece();
    if (piece.record->size > 4096) return {};
    const Span span{piece.record->source.get(), piece.record->offset + piece.offset,
                    tensor->bytes()};
    if (wanted_ != nullptr) {
      wanted_->push_back(span);
      return {};
    }
    const std::string bytes = span.source->read(span.offset, span.size);
    ByteReader in(bytes, "a scalar");
    switch (tensor->dtype()) {
      case DType::float64: return in.read<double>();
      case DType::float32: return in.read<float>();
      case DType::bfloat16: return std::bit_cast<float>(uint32_t{in.read<uint16_t>()} << 16U);
      case DType::int64: return in.read<int64_t>();
      case DType::int32: return in.read<int32_t>();
      default: return {};
    }
  }

  const pickle::Graph& graph_;
  const Archive& archive_;
  std::vector<Span>* wanted_;
  size_t budget_ = 200'000;  // How many more members may be converted.
  Allowance work_{limits::kNamingWork};
};

}  // namespace

std::shared_ptr<const Json> plain_state(const pickle::Graph& graph, const Archive& archive) {
  std::vector<Span> scalars;
  if (archive.pickle->source->is_slow()) Converter(graph, archive, &scalars).convert(graph.root, 0);
  const Fetch fetch(std::move(scalars));
  return std::make_shared<const Json>(Converter(graph, archive).convert(graph.root, 0));
}

}  // namespace ckavg::pytorch
