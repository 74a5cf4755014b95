// Merges models as a mergekit YAML file describes. docs/merging.md lists the supported methods and
// keys.
#pragma once

#include <filesystem>

#include "ckavg/average.h"

namespace ckavg {

/// The settings that a mergekit file does not hold. Each field is the option of `ckavg merge` with
/// the same name. `AverageOptions` describes the fields in full.
struct MergeOptions {
  std::optional<int64_t> seed;  ///< Decides which elements DARE drops. The default is 0.
  std::string dtype;  ///< Such as "bfloat16". Overrides the file's `out_dtype` and `dtype`.
  bool for_inference = false;  ///< Write only the weights, the config and the tokenizer.
  OutputFormat format = OutputFormat::same;
  uint64_t max_shard_size = AverageOptions::kDefaultShardSize;  ///< In bytes.
  bool overwrite = false;    ///< Replace an output folder even if ckavg did not write that folder.
  std::optional<Part> part;  ///< Write only this share of the files, for `commit` to publish.
  bool dry_run = false;      ///< Check and report everything, and write nothing.
  RunOptions run;
};

/// Runs the mergekit file `config`, and writes the merged model to `output`. Throws an Error on
/// failure, as `average` does. The result's `mixes` hold the settings that each tensor got.
AverageResult merge(const std::filesystem::path& config, const std::filesystem::path& output,
                    const MergeOptions& options = {});

}  // namespace ckavg
