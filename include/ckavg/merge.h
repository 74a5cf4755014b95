// Runs a mergekit file. docs/merging.md says which methods and keys it may have.
#pragma once

#include <filesystem>

#include "ckavg/average.h"

namespace ckavg {

/// Each field is the option of `ckavg merge` with the same name.
struct MergeOptions {
  std::optional<int64_t> seed;
  std::string dtype;  ///< If set, it replaces the file's `out_dtype` and `dtype`.
  bool for_inference = false;
  OutputFormat format = OutputFormat::same;
  uint64_t max_shard_size = AverageOptions::kDefaultShardSize;
  bool overwrite = false;
  std::optional<Part> part;
  bool dry_run = false;
  RunOptions run;
};

/// Throws an Error, as `average` does. The result's `mixes` have each tensor's resolved settings.
AverageResult merge(const std::filesystem::path& config, const std::filesystem::path& output,
                    const MergeOptions& options = {});

}  // namespace ckavg
