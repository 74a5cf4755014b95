// What to average and how. Most fields are the command-line option of the same name.
//
// A "run" is the folder in which one training saves its checkpoints. An "input" is a checkpoint
// that goes into the average. The "donor" is the input that supplies everything that is not
// averaged, such as the optimizer's state, the step and the config.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckavg {

/// Whether lower or higher values of a metric are better.
enum class Direction { minimize, maximize };

/// Chooses checkpoints from a run. With nothing set, the inputs are taken as they are listed.
struct Selection {
  std::optional<int64_t> last;  ///< Take the N checkpoints from the latest steps or epochs.
  std::optional<int64_t> best;  ///< Take the best N checkpoints by `metric`.
  std::string metric;  ///< The metric for `best` and `until_best`. Empty for the run's own.

  /// Which values of `metric` are better. Empty to infer that.
  std::optional<Direction> direction;

  std::optional<int64_t> until;  ///< Take no checkpoint after this step.
  bool until_best = false;       ///< Take no checkpoint after the best one by `metric`.
  int64_t min_gap = 0;           ///< Keep the chosen checkpoints at least this many steps apart.

  /// A regular expression for custom checkpoint names, with one group that captures the step. Empty
  /// to recognise the usual names.
  std::string pattern;

  /// Accept a run that has fewer checkpoints than `last` or `best` asks for.
  bool allow_fewer = false;

  /// Take no checkpoint before this step. If set alone, takes every checkpoint from this step on.
  std::optional<int64_t> since;

  bool per_run = false;  ///< Treat each input as a run, and apply the other fields within each run.

  /// A log, a folder of logs or a table from which to read the metric. Empty to use what the run
  /// itself recorded.
  std::filesystem::path metrics_from;
};

/// How a call is executed: threads, checks, callbacks and the handling of warnings.
struct RunOptions {
  unsigned threads = 0;  ///< How many threads to use. 0 means one for each core, up to 8.
  bool verify = true;    ///< Check the inputs' checksums.
  bool fsync = true;     ///< Return only when the output has reached the disk.

  /// Optional callbacks. Both are called on the calling thread, about ten times a second.
  /// `progress` receives the bytes read so far and the total to read. When `should_stop` returns
  /// true, the work is undone and an Error of the kind `interrupted` is thrown.
  std::function<void(uint64_t done, uint64_t total)> progress;
  std::function<bool()> should_stop;

  bool strict = false;  ///< Throw an Error at any warning, and publish or delete nothing.
  std::vector<std::string> allow;  ///< The codes of warnings to demote to notes (see Diagnostic).

  /// `buffer` limits the bytes held in memory that were read ahead from slow storage, or are
  /// waiting to be uploaded.
  static constexpr uint64_t kDefaultBuffer = uint64_t{256} << 20U;
  uint64_t buffer = kDefaultBuffer;
};

/// Which of the listed inputs is the donor.
enum class Donor { first, last };

/// Whether integer tensors are averaged, or keep the donor's values.
enum class Integers { mean, keep };

/// How LoRA adapters are averaged. `factors` averages the A and B matrices separately, and keeps
/// the rank. `exact` produces the mean of the updates B A, at a higher rank.
enum class Lora { factors, exact };

/// The output's format. All but `same` hold the weights alone.
enum class OutputFormat {
  same,         ///< The donor's format and content. An output named *.safetensors is converted.
  torch,        ///< A PyTorch file with an OrderedDict under "model".
  libtorch,     ///< Like `torch`, but with plain dicts, which torch::pickle_load can read.
  safetensors,  ///< One file or, for folder inputs and a name without that suffix, a folder.
  state_dict,   ///< A PyTorch file for model.load_state_dict(torch.load(path)).
};

/// With `AverageOptions::align`, what becomes of weights that only some inputs have: the donor's
/// values are kept, or the inputs that have the weights are averaged.
enum class Missing { donor, mean };

/// How the inputs are combined. An input's "change" is its difference from `AverageOptions::base`.
/// All methods but `mean` and `slerp` need a base.
enum class Method {
  mean,         ///< The weighted mean.
  slerp,        ///< Spherical interpolation between two inputs.
  model_stock,  ///< The mean change, scaled according to the angles between the changes.
  ties,         ///< Keeps each change's largest elements, then averages those that agree in sign.
  dare_linear,  ///< Drops elements of each change at random, rescales the rest, then averages.
  dare_ties,    ///< Drops elements like `dare_linear`, then resolves signs like `ties`.
};

/// One of an average's inputs.
struct AveragedInput {
  std::filesystem::path path;

  /// The training step, or the epoch if the trainer counts no steps. Empty if unknown.
  std::optional<int64_t> step;

  double weight = 0;  ///< The input's share of the mean.
  size_t rank = 0;    ///< The input's position by age: 0 for the oldest.

  /// The distance of this input's tensors from the mean of the other inputs' tensors, relative to
  /// the norm of that mean. Measured on a sample. Empty if there is only one input.
  std::optional<double> distance;

  /// `weight` before the weights were scaled to sum to 1. With this value, a later average of the
  /// same inputs can repeat the arithmetic exactly.
  double unscaled_weight = 0;

  /// With `Selection::per_run`, the index of the run that this input came from.
  std::optional<size_t> run;
};

/// One machine's share of the files of an output that `count` machines write together.
struct Part {
  int64_t index = 0;  ///< From 0 to `count` - 1.
  int64_t count = 1;
};

/// The options of `average`. The defaults produce the plain mean, in the donor's format.
struct AverageOptions {
  Selection selection;

  /// The `inputs` of an earlier result, to use instead of selecting again from a run that may have
  /// grown. Their weights are reused too, unless all are 0, or `weights` is set, or `weighting`
  /// goes by position ("uniform", "ramp", "ema:DECAY" or "wsm").
  std::vector<AveragedInput> fixed_inputs;

  std::vector<double> weights;  ///< One weight for each listed input. Empty to use `weighting`.
  bool normalize = true;        ///< Scale the weights to sum to 1. If false, use them as they are.

  /// The rule that computes the weights. Empty means "uniform". By position: "ramp", "ema:DECAY" or
  /// "wsm". By step: "steps", "power:WIDTH", "posthoc:WIDTH" or "interval". docs/selection.md has
  /// the formulas.
  std::string weighting;

  /// Where in a checkpoint the tensors to average are, such as "model" or "extra_state.ema". Empty
  /// to detect the place.
  std::vector<std::string> keys;

  /// If not empty, only tensors whose names contain a match of one of these regular expressions are
  /// averaged.
  std::vector<std::string> include;

  /// Tensors whose names contain a match of one of these regular expressions keep the donor's
  /// values.
  std::vector<std::string> exclude;

  /// Which listed input is the donor. The default is the first or, for TensorFlow, the newest.
  std::optional<Donor> metadata_from;

  /// The default is `mean`, but `keep` for TensorFlow, Keras and NumPy.
  std::optional<Integers> integers;

  bool accumulate_float64 = false;  ///< Compute the sums in float64.

  /// The dtype of the averaged floating-point tensors, such as "bfloat16". Empty to keep each
  /// tensor's own.
  std::string dtype;

  bool drop_optimizer = false;  ///< Leave the optimizer's state out of the output.
  OutputFormat format = OutputFormat::same;
  static constexpr uint64_t kDefaultShardSize = 5'000'000'000;

  /// The size limit of a shard, in bytes, when a folder is converted to safetensors.
  uint64_t max_shard_size = kDefaultShardSize;

  /// Replace an output folder even if ckavg did not write it, or it has changed since.
  bool overwrite = false;

  /// Write only this share of an output folder's files. Once every part is written, call `commit`
  /// to publish the folder.
  std::optional<Part> part;

  bool dry_run = false;  ///< Check and report everything, and write nothing.
  RunOptions run;

  /// Match the tensors of a base model with those of its fine-tune, despite different prefixes, old
  /// names, heads and vocabulary sizes.
  bool align = false;

  /// Rules that rewrite tensor names in the inputs other than the donor. Each is "REGEX=TEXT".
  std::vector<std::string> renames;

  Lora lora = Lora::factors;

  /// For the weighting "posthoc:WIDTH": the relative widths of the power-function averages that the
  /// inputs are snapshots of.
  std::vector<double> input_widths;

  /// The model of which the inputs are adapters or fine-tunes. If set, the output is the whole
  /// merged model, in the base's layout. docs/merging.md has the details.
  std::filesystem::path base;
  Method method = Method::mean;

  /// The fraction of each change that TIES and DARE keep. The default is 1.
  std::optional<double> density;

  std::optional<double> scale;  ///< Multiplies the merged change. The default is 1.
  std::optional<int64_t> seed;  ///< Decides which elements DARE drops. The default is 0.

  /// Rules that set other weights for some tensors. Each is "REGEX=A,B", with one weight for each
  /// input. The first rule that matches a tensor's name applies.
  std::vector<std::string> weights_for;

  Missing missing = Missing::donor;

  /// Write only what serving needs: the weights, the config and the tokenizer. Implies
  /// `drop_optimizer`.
  bool for_inference = false;
};

}  // namespace ckavg
