#include "frameworks/token_tables.h"

#include "base/pattern.h"

namespace ckavg {

bool is_token_embedding(std::string_view name) {
  static const Pattern names(
      R"((.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|tokens_embed|embeddings?)\.weight)");
  return names.match(name).has_value();
}

bool is_token_head(std::string_view name) {
  static const Pattern names(
      R"(((model|language_model)\.)*(lm_head|embed_out|proj_out|output_projection|vocab_projector|)"
      R"((cls\.predictions|lm_head)\.decoder)\.weight)");
  return names.match(name).has_value();
}

}  // namespace ckavg
