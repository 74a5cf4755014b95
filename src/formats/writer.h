// Settles what form an output takes.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "ckavg/options.h"
#include "model/checkpoint.h"

namespace ckavg {

struct Writer {
  /// Whether the output has all that the donor has, or else its weights alone.
  bool keeps_the_rest = false;

  /// What the output's name should end in. Empty for a folder.
  std::string_view suffix;

  /// Whether the writer splits the weights into files of at most --max-shard-size.
  bool makes_shards = false;

  /// This function refers to the donor, and must not outlive it.
  std::function<Layout(const Weights&, const Changes&)> lay_out;
};

/// Whether the output's name ends in a slash, which makes the output a folder whatever the donor
/// is.
bool asks_for_folder(const std::filesystem::path& output);

/// Chooses by `format`, the donor's format and the suffix of `output`, which may be empty.
Writer choose_writer(const Checkpoint& donor, OutputFormat format,
                     std::optional<uint64_t> max_shard_size, const std::filesystem::path& output);

/// Stands in for the donor's own format where the output has a tensor that the donor lacks, such as
/// `new_tensor`. A model's folder gets new shards. Most other formats are refused.
Writer grown_model_writer(const Checkpoint& donor, std::optional<uint64_t> max_shard_size,
                          const std::filesystem::path& output, const std::string& new_tensor);

/// For an adapter whose donor is a lone file, and whose config changes. The output is then a folder
/// with the file under the name that PEFT loads, to which the caller adds the config.
Writer adapter_folder_writer(const Checkpoint& donor, const std::filesystem::path& output);

}  // namespace ckavg
