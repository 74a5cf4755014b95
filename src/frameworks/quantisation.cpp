#include "frameworks/quantisation.h"

#include <nlohmann/json.hpp>

#include <array>
#include <map>

#include "codec/json.h"
#include "frameworks/meaning.h"
#include "store/files.h"

namespace ckavg {
namespace {

// How a quantisation library names its tensors. A scheme matches if, for some prefix `stem`, the
// tensor `stem + marker` exists and the tensor `stem + codes` is not an ordinary float. Every
// tensor whose name starts with `stem` plus one of `members` then belongs to the same quantised
// weight.
struct Scheme {
  std::string_view name;
  std::string_view marker;
  std::string_view codes;
  std::array<std::string_view, 4> members;
};

constexpr auto kSchemes = std::to_array<Scheme>({
    {"GPTQ or AWQ", "qweight", "qweight", {"qweight", "qzeros", "scales", "g_idx"}},
    {"bitsandbytes", "weight.absmax", "weight", {"weight"}},
    {"bitsandbytes", "SCB", "weight", {"weight", "SCB"}},
    {"compressed-tensors", "weight_packed", "weight_packed", {"weight"}},
    {"HQQ", "W_q", "W_q", {"W_q", "scale", "zero"}},
    {"EXL2", "q_weight", "q_weight", {"q_"}},
    {"quanto", "weight._scale", "weight._data", {"weight"}},
    {"torchao", "_weight_qdata", "_weight_qdata", {"_weight_"}},
    {"MXFP4", "_scales", "_blocks", {"_blocks", "_scales"}},
    {"codes with scales", "scales", "weight", {"weight", "scales", "biases"}},
    {"codes with scales", "scale_weight", "weight", {"weight", "scale_"}},
    {"codes with scales", "scale", "weight", {"weight", "scale", "zero_point"}},
    {"codes with scales", "_scale", "", {}},
    {"codes with scales", "_scales", "", {}},
    {"codes with scales", "_scale_inv", "", {}},
});

bool may_be_codes(const Entry& entry) {
  const Tensor* tensor = entry.tensor();
  return tensor != nullptr && !tensor->shape().empty() &&
         (size_of(tensor->dtype()) == 1 || family_of(tensor->dtype()) == Family::integer);
}

using IndexesByName = std::map<std::string, size_t, std::less<>>;

bool declares_quantisation(const std::filesystem::path& folder) {
  if (is_file(folder / "quantize_config.json") || is_file(folder / "hf_quant_config.json"))
    return true;
  const Json config = read_json_if_sound(folder / "config.json");
  return !at_path(config, "quantization_config").is_null() ||
         !at_path(config, "quantization").is_null();
}

// Handles schemes that are not in the table. If the config names a quantiser, any tensor of
// one-byte or integer elements (except bool and int64) counts as codes, whatever its name. The
// layer's other tensors, except the bias, count as scales.
void add_declared(const Checkpoint& checkpoint, const IndexesByName& entries,
                  std::unordered_map<size_t, std::string_view>& found) {
  const std::filesystem::path folder = folder_of(checkpoint);
  std::map<std::string, bool> declared;  // By component.
  for (const auto& [name, index] : entries) {
    const Entry& entry = checkpoint.entries[index];
    if (!may_be_codes(entry) || entry.tensor()->dtype() == DType::boolean ||
        entry.tensor()->dtype() == DType::int64)
      continue;
    const std::string component = checkpoint.knows_its_model() ? entry.key() : "";
    if (!declared.contains(component))
      declared[component] = declares_quantisation(folder / component);
    if (!declared[component]) continue;
    found.emplace(index, "as its config says");
    const std::string layer = name.substr(0, name.rfind('.') + 1);
    for (auto next = entries.lower_bound(layer);
         !layer.empty() && next != entries.end() && next->first.starts_with(layer); ++next) {
      const std::string_view member = std::string_view(next->first).substr(layer.size());
      if (member != "bias" && member.find('.') == std::string_view::npos)
        found.emplace(next->second, "as its config says");
    }
  }
}

}  // namespace

std::unordered_map<size_t, std::string_view> find_quantised(const Checkpoint& checkpoint,
                                                            const Weights& weights) {
  IndexesByName entries;
  for (const auto& [name, entry] : weights.items) entries.emplace(name, entry);

  std::unordered_map<size_t, std::string_view> found;
  for (const auto& [name, entry] : entries) {
    for (const Scheme& scheme : kSchemes) {
      if (!name.ends_with(scheme.marker)) continue;
      const std::string stem = name.substr(0, name.size() - scheme.marker.size());
      const auto codes = entries.find(stem + std::string(scheme.codes));
      if (codes == entries.end()) continue;
      // bitsandbytes can pack its codes into a float dtype, for FSDP's sake.
      if (scheme.name != "bitsandbytes" && !may_be_codes(checkpoint.entries[codes->second])) {
        continue;
      }
      found.emplace(codes->second, scheme.name);
      found.emplace(entry, scheme.name);
      for (const std::string_view member : scheme.members) {
        const std::string start = stem + std::string(member);
        for (auto next = entries.lower_bound(start);
             !member.empty() && next != entries.end() && next->first.starts_with(start); ++next) {
          found.emplace(next->second, scheme.name);
        }
      }
    }
  }
  add_declared(checkpoint, entries, found);
  return found;
}

}  // namespace ckavg
