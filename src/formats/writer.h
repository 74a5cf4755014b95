// Chooses the format of an output. The donor is the input that supplies everything that is not
// averaged, and by default the output has the donor's format.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "ckavg/options.h"
#include "model/checkpoint.h"

namespace ckavg {

struct Writer {
  /// True if the output keeps everything else that the donor has. False if it holds only weights.
  bool keeps_the_rest = false;

  /// The suffix that the output's name should have. Empty for a folder.
  std::string_view suffix;

  /// Whether the writer splits the weights into files of at most --max-shard-size.
  bool makes_shards = false;

  /// Builds the output's layout. The function refers to the donor, and must not outlive the donor.
  std::function<Layout(const Weights&, const Changes&)> lay_out;
};

/// Returns whether the output's name ends in a slash. Such an output is a folder, even if the donor
/// is a file.
bool asks_for_folder(const std::filesystem::path& output);

/// Chooses a writer from `format`, the donor's format and the suffix of `output`. `output` may be
/// empty.
Writer choose_writer(const Checkpoint& donor, OutputFormat format,
                     std::optional<uint64_t> max_shard_size, const std::filesystem::path& output);

/// Returns the writer to use, in place of the donor's own format, when the output has a tensor that
/// the donor lacks. A model folder is sharded afresh, and a safetensors file is rebuilt. For any
/// other format, throws an error that names `new_tensor`.
Writer grown_model_writer(const Checkpoint& donor, std::optional<uint64_t> max_shard_size,
                          const std::filesystem::path& output, const std::string& new_tensor);

/// Returns the writer for an adapter whose config changes and whose donor is a single file. The
/// output is a folder that holds the file under the name that PEFT loads. The caller adds the
/// config.
Writer adapter_folder_writer(const Checkpoint& donor, const std::filesystem::path& output);

}  // namespace ckavg
