// What models call their embedding of tokens and their head.
#pragma once

#include <string_view>

namespace ckavg {

/// Whether the tensor is the matrix that turns tokens into vectors.
bool is_token_embedding(std::string_view name);

/// Whether the tensor is the matrix that gives each token its score.
bool is_token_head(std::string_view name);

}  // namespace ckavg
