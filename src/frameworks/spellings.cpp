#include "frameworks/spellings.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace ckavg {
namespace {

bool has_part(std::string_view name, std::initializer_list<std::string_view> wanted) {
  return std::ranges::any_of(split(name, '.'),
                             [&](const std::string& part) { return is_one_of(part, wanted); });
}

}  // namespace

std::string unwrapped_name(std::string_view name) {
  std::vector<std::string> parts = split(name, '.');
  std::erase_if(parts, [](const std::string& part) {
    return is_one_of(part, {"module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module",
                            "_checkpoint_wrapped_module"});
  });
  return parts.empty() ? std::string(name) : join(parts, ".");
}

std::vector<std::string> renumbered_layers(std::vector<std::string> names,
                                           std::string_view format) {
  if (format != "hdf5") return names;
  const auto kind_and_number = [](const std::string& part) {
    const size_t joint = part.rfind('_');
    const std::optional<int64_t> number =
        joint == std::string::npos ? std::nullopt : parse_integer(part.substr(joint + 1));
    return number ? std::pair(part.substr(0, joint), *number) : std::pair(part, int64_t{0});
  };
  std::map<std::string, std::map<int64_t, size_t>> ranks;  // By kind, and then by number.
  for (const std::string& name : names) {
    for (const std::string& part : split(name, '/')) {
      const auto [kind, number] = kind_and_number(part);
      ranks[kind][number] = 0;
    }
  }
  for (auto& [kind, numbers] : ranks) {
    for (size_t rank = 0; auto& item : numbers) item.second = rank++;
  }
  for (std::string& name : names) {
    std::vector<std::string> parts = split(name, '/');
    for (std::string& part : parts) {
      const auto [kind, number] = kind_and_number(part);
      part = kind + '_' + std::to_string(ranks[kind][number]);
    }
    name = join(parts, "/");
  }
  return names;
}

std::string modern_name(std::string_view name) {
  std::vector<std::string> parts = split(unwrapped_name(name), '.');
  if (parts.empty()) return std::string(name);
  std::string& last = parts.back();
  // Other layers have a "gamma" too, and keep that name.
  const bool is_norm = parts.size() > 1 && contains(lowercase(parts[parts.size() - 2]), "norm");
  if (is_norm && last == "gamma") last = "weight";
  if (is_norm && last == "beta") last = "bias";
  if (last == "weight_g") last = "parametrizations.weight.original0";
  if (last == "weight_v") last = "parametrizations.weight.original1";
  return join(parts, ".");
}

std::optional<size_t> vocabulary_axis(std::string_view name) {
  if (name.ends_with("final_logits_bias")) return 1;
  const bool has_tokens =
      has_part(name, {"word_embeddings", "embed_tokens", "wte", "shared", "tok_embeddings",
                      "token_embedding", "embed_in", "embed_out", "tok_emb", "lm_head",
                      "vocab_projector", "output_projection", "proj_out", "predictions",
                      "tokens_embed", "generator_lm_head", "pred_layer"}) ||
      name.ends_with(".embeddings.weight") || is_one_of(name, {"decoder.weight", "decoder.bias"});
  // A head may also have layers before the one that gives the tokens' scores.
  return has_tokens && !has_part(name, {"dense", "transform", "layer_norm", "LayerNorm"})
             ? std::optional<size_t>(0)
             : std::nullopt;
}

bool is_pretraining_head(std::string_view name) {
  return has_part(name, {"predictions", "seq_relationship", "lm_head", "lm_predictions",
                         "vocab_transform", "vocab_layer_norm", "vocab_projector", "quantizer",
                         "project_q", "project_hid", "discriminator_predictions"});
}

bool is_optional_tensor(std::string_view name) {
  return has_part(name, {"pooler", "position_ids", "token_type_ids", "masked_bias", "inv_freq"}) ||
         name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         // The first releases of T5 have this table, which no version of the model reads.
         name.ends_with(".EncDecAttention.relative_attention_bias.weight");
}

}  // namespace ckavg
