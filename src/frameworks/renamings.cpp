#include "frameworks/renamings.h"

#include <utility>
#include <vector>

#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/spellings.h"
#include "frameworks/token_tables.h"

namespace ckavg {

std::string canonical_name(std::string_view name) {
  static const std::vector<std::pair<Pattern, std::string_view>> rules = {
      // Vision-language models nest their language model and their towers in several ways.
      {Pattern(R"(^((model|language_model)\.)+)"), ""},
      {Pattern(R"((_tower\.)vision_model\.)"), "$1"},
      // ViT and its kin.
      {Pattern(R"(\bencoder\.layer\.)"), "layers."},
      {Pattern(R"(\.attention\.(attention|self)\.(q|k|v)(uery|ey|alue)\.)"), ".attention.$2_proj."},
      {Pattern(R"(\.attention\.output\.dense\.)"), ".attention.o_proj."},
      {Pattern(R"((\d)\.intermediate\.dense\.)"), "$1.mlp.fc1."},
      {Pattern(R"((\d)\.output\.dense\.)"), "$1.mlp.fc2."},
      // Swin as a backbone, and SegFormer.
      {Pattern(R"((encoder|backbone|model)\.swin\.)"), "$1."},
      {Pattern(R"(\bencoder\.block\.(\d+)\.(\d+)\.)"), "stages.$1.blocks.$2."},
      {Pattern(R"(\.mlp\.dense(\d)\.)"), ".mlp.fc$1."},
      {Pattern(R"(\.linear_projections\.)"), ".linear_c."},
      // DETR and its kin.
      {Pattern(R"(\bbackbone\.conv_encoder\.)"), "backbone."},
      {Pattern(R"(\bencoder\.aifi\.)"), "encoder.encoder."},
      {Pattern(R"(_attn\.out_proj\.)"), "_attn.o_proj."},
      {Pattern(R"((\d)\.fc(\d)\.)"), "$1.mlp.fc$2."},
      // T5Gemma 2, and the text encoders of a diffusion pipeline.
      {Pattern(R"(^(encoder|text_encoder\w*)\.text_model\.)"), "$1."},
      // Mixtral and its kin.
      {Pattern(R"(\.block_sparse_moe\.)"), ".mlp."},
      {Pattern(R"(\.mlp\.router(\.layer)?\.)"), ".mlp.gate."},
      {Pattern(R"(\.mlp\.input_linear\.weight$)"), ".mlp.experts.gate_up_proj"},
      {Pattern(R"(\.mlp\.output_linear\.weight$)"), ".mlp.experts.down_proj"},
      {Pattern(R"((\.experts\.\d+\.)w1\.)"), "$1gate_proj."},
      {Pattern(R"((\.experts\.\d+\.)w2\.)"), "$1down_proj."},
      {Pattern(R"((\.experts\.\d+\.)w3\.)"), "$1up_proj."},
      // GPT-NeoX.
      {Pattern(R"(^embed_out\.)"), "lm_head."},
  };
  std::string spelled = modern_name(name);
  for (const auto& [pattern, replacement] : rules) spelled = pattern.replace(spelled, replacement);
  return spelled;
}

bool names_tower(std::string_view part) {
  static const Pattern towers(
      "tower|visual|audio|image|coder|head|classifier|^(layers?|blocks|h)$");
  return towers.occurs_in(part);
}

bool is_in_task_head(std::string_view name) {
  static const Pattern names(R"((\D+\.)?(\w*classifier|score|\w*head|pooler|qa_outputs)\..*)");
  return (names.match(name) || is_for_labels(name)) && !is_token_head(name) &&
         !is_token_embedding(name);
}

bool is_for_labels(std::string_view name) {
  static const Pattern names(
      R"(((classifier|classification_head|score)(\.out_proj|\.linear_out|\.\d+)?|head(\.fc)?|fc|)"
      R"(qa_outputs)\.(weight|bias))");
  return names.match(name).has_value();
}

bool is_named_as_conv1d(std::string_view module) {
  return is_one_of(module.substr(module.rfind('.') + 1), {"c_attn", "q_attn", "c_proj", "c_fc"});
}

bool has_conv1d_layers(std::string_view model_type) {
  return is_one_of(model_type,
                   {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"});
}

}  // namespace ckavg
