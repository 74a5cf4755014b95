// Compares the configs and tokenizers beside the inputs' weights. Two tensors of one name and shape
// can still mean different things: row 7 may be another token, or a LoRA factor may be scaled by
// another alpha.
#pragma once

#include "base/diagnostics.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Returns the folder that holds a checkpoint's configs: the checkpoint itself if it is a folder,
/// and otherwise its parent.
std::filesystem::path folder_of(const Checkpoint& checkpoint);

/// Returns a warning for each vocabulary, list of labels, LoRA scale or config that both
/// checkpoints have, and in which they differ.
Diagnostics compare_meanings(const Checkpoint& donor, const Checkpoint& other);

/// For each input, the number of tokens in the tokenizer beside its weights. A count is empty if
/// the input has no tokenizer that can be read. All are empty if the inputs' tokenizers are the
/// same files, since there is then no need to parse them.
std::vector<std::optional<uint64_t>> count_tokens(std::span<const CheckpointPtr> inputs);

}  // namespace ckavg
