#include "frameworks/token_tables.h"

#include <nlohmann/json.hpp>

#include "base/pattern.h"
#include "base/text.h"

namespace ckavg {
namespace {

std::string model_type_in(const Json& config) { return text_at(config, "model_type").value_or(""); }

bool is_encoder_decoder(const Json& config) {
  return at_path(config, "is_encoder_decoder") == true ||
         language_setting(config, "is_encoder_decoder") == true;
}

}  // namespace

bool is_token_embedding(std::string_view name) {
  static const Pattern names(
      R"((.*\.)?(embed_tokens|wte|word_embeddings?|shared|embed_in|tok_embeddings|tokens_embed|)"
      R"((input|token)_embedding|embeddings?)\.weight)");
  return names.match(name).has_value();
}

bool is_token_head(std::string_view name) {
  static const Pattern names(
      R"((((model|language_model)\.)*(embed_out|proj_out|output_projection|vocab_projector)|)"
      R"((\D+\.)?(lm_head(\.out_proj|\.decoder)?|cls\.predictions\.decoder))\.weight)");
  return names.match(name).has_value();
}

bool is_in_input_tower(std::string_view name) {
  static const Pattern towers("encoder|qformer|vision|visual|audio");
  return towers.occurs_in(name);
}

const Json& language_setting(const Json& config, std::string_view key) {
  for (const char* path :
       {"text_config", "llm_config", "language_config", "thinker_config/text_config", "decoder"}) {
    if (const Json& part = at_path(config, path); part.is_object()) return at_path(part, key);
  }
  return at_path(config, key);
}

bool may_tie_head(const Json& config) {
  const Json& inner = language_setting(config, "tie_word_embeddings");
  const Json& stated = at_path(config, "tie_word_embeddings");
  return config.is_object() && (inner == true || (stated.is_null() ? inner : stated) != false);
}

std::string owner_of_head(std::string_view embedding) {
  static const Pattern nested(R"((?:model\.)?(\w+\.)(?<!^model\.)(?:model|transformer)\..*)");
  const std::optional<Pattern::Groups> groups = nested.match(embedding);
  return groups ? groups->front() : "";
}

std::optional<std::string> unusual_head_name(const Json& config) {
  const std::string type = model_type_in(config);
  if (is_one_of(type, {"gpt_neox", "gpt_neox_japanese"})) return "embed_out.weight";
  if (is_one_of(type, {"biogpt", "trocr"})) return "output_projection.weight";
  if (is_one_of(type, {"modernbert", "modernbert-decoder"})) return "decoder.weight";
  if (type == "bert-generation") return "lm_head.decoder.weight";
  if (type == "rwkv") return "head.weight";
  if (is_one_of(type, {"whisper", "moonshine", "moonshine_streaming"})) return "proj_out.weight";
  return std::nullopt;
}

bool names_head_bias_twice(const Json& config) { return model_type_in(config) != "esm"; }

bool ties_more_than_head(const Json& config) {
  // The encoders of the speech models that have an unusual head take no tokens.
  return (is_encoder_decoder(config) && !unusual_head_name(config)) ||
         is_one_of(model_type_in(config),
                   {"blt", "csm", "diffusion_gemma", "luke", "neomme", "prophetnet", "shieldgemma2",
                    "xlm-prophetnet", "zamba", "zamba2"});
}

bool confuses_trained_tokens(const Json& config) {
  return is_one_of(model_type_in(config),
                   {"luke", "marian", "prophetnet", "shieldgemma2", "t5gemma", "xlm-prophetnet"});
}

bool is_stored_for_several_modules(std::string_view name, const Json& config) {
  if (model_type_in(config) == "fsmt") return name.ends_with(".output_projection.weight");
  if (model_type_in(config).starts_with("zamba")) return contains(name, ".shared_transf");
  return is_encoder_decoder(config) &&
         (name == "shared.weight" || name.ends_with(".shared.weight"));
}

}  // namespace ckavg
