// What to average and how. Each field is the command-line option of the same name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckavg {

enum class Direction { minimize, maximize };

/// Chooses checkpoints from a run. With nothing set, the inputs are taken as they are listed.
struct Selection {
  std::optional<int64_t> last;
  std::optional<int64_t> best;
  std::string metric;                  ///< Empty for the run's own.
  std::optional<Direction> direction;  ///< Empty to infer it.
  std::optional<int64_t> until;
  bool until_best = false;
  int64_t min_gap = 0;
  std::string pattern;
  bool allow_fewer = false;
  std::optional<int64_t> since;
  bool per_run = false;  ///< Each input is a run, and the rest of this applies within each.

  /// A log, a folder of logs or a table to take the scores from. Empty for the usual places.
  std::filesystem::path metrics_from;
};

struct RunOptions {
  unsigned threads = 0;  ///< 0 for one a core, up to 8.
  bool verify = true;    ///< Check the inputs' checksums.
  bool fsync = true;     ///< Return only when the output is on the disk.

  /// Both are called on the calling thread, about ten times a second. `progress` counts bytes read.
  /// When `should_stop` returns true, the work is undone and an `interrupted` Error is thrown.
  std::function<void(uint64_t done, uint64_t total)> progress;
  std::function<bool()> should_stop;

  bool strict = false;  ///< Any warning is an Error, and nothing is published or deleted.
  std::vector<std::string> allow;  ///< The codes of warnings that are to be only notes.

  /// The most bytes that are read ahead from a slow store, or wait to be sent to one.
  static constexpr uint64_t kDefaultBuffer = uint64_t{256} << 20U;
  uint64_t buffer = kDefaultBuffer;
};

enum class Donor { first, last };
enum class Integers { mean, keep };
enum class Lora { factors, exact };
enum class OutputFormat { same, torch, libtorch, safetensors, state_dict };
enum class Missing { donor, mean };
enum class Method { mean, slerp, model_stock, ties, dare_linear, dare_ties };

/// One of an average's inputs.
struct AveragedInput {
  std::filesystem::path path;
  std::optional<int64_t> step;
  double weight = 0;
  size_t rank = 0;  ///< By age: 0 for the oldest.

  /// How far its weights are from the mean of the other inputs', relative to the size of that mean.
  /// It is measured on a sample. Empty for a single input.
  std::optional<double> distance;

  /// The weight before the weights were scaled to sum to 1. With this, a later average of the same
  /// inputs can repeat the arithmetic exactly.
  double unscaled_weight = 0;

  /// With `Selection::per_run`, the position of its run among the inputs.
  std::optional<size_t> run;
};

/// Share `index`, from 0, of `count`.
struct Part {
  int64_t index = 0;
  int64_t count = 1;
};

struct AverageOptions {
  Selection selection;

  /// The inputs of an earlier result, in place of selecting again from a run that may have grown.
  /// Their weights apply too, unless `weights` or a weighting by position is set, or they are all
  /// 0.
  std::vector<AveragedInput> fixed_inputs;

  std::vector<double> weights;  ///< One for each listed input.
  bool normalize = true;
  std::string weighting;  ///< Such as "ramp" or "power:0.1". docs/selection.md lists them.

  std::vector<std::string> keys;     ///< Empty to detect where the weights are.
  std::vector<std::string> include;  ///< Regular expressions, searched for in tensor names.
  std::vector<std::string> exclude;
  std::optional<Donor> metadata_from;
  std::optional<Integers> integers;
  bool accumulate_float64 = false;

  std::string dtype;  ///< Such as "bfloat16". Empty to keep each tensor's own.
  bool drop_optimizer = false;
  OutputFormat format = OutputFormat::same;
  static constexpr uint64_t kDefaultShardSize = 5'000'000'000;
  uint64_t max_shard_size = kDefaultShardSize;  ///< In bytes, when a folder becomes safetensors.
  bool overwrite = false;

  std::optional<Part> part;  ///< Write only this share of a folder, for `commit` to publish.

  bool dry_run = false;
  RunOptions run;

  bool align = false;
  std::vector<std::string> renames;  ///< Each is "REGEX=TEXT".
  Lora lora = Lora::factors;
  std::vector<double> input_widths;  ///< For the weighting "posthoc:WIDTH".

  /// The model that the inputs are changes to. The output is then the whole model, in the base's
  /// layout. docs/merging.md describes this and the fields after it.
  std::filesystem::path base;
  Method method = Method::mean;
  std::optional<double> density;
  std::optional<double> scale;
  std::optional<int64_t> seed;
  std::vector<std::string> weights_for;  ///< Each is "REGEX=A,B".

  Missing missing = Missing::donor;
  bool for_inference = false;
};

}  // namespace ckavg
