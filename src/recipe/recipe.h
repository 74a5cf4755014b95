// The options of an average, checked and parsed once. All code below the commands reads a Recipe,
// and never the loose AverageOptions that it came from.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/diagnostics.h"
#include "base/pattern.h"
#include "ckavg/options.h"
#include "model/dtype.h"
#include "model/mixing.h"
#include "recipe/combinations.h"
#include "recipe/weighting.h"

namespace ckavg {

/// One rule of --rename.
struct Rename {
  Pattern pattern;
  std::string replacement;

  /// Parses "REGEX=TEXT". Throws a usage error for anything else.
  static Rename parse(const std::string& rule);
};

/// One rule of --weights-for.
struct WeightsFor {
  Pattern pattern;
  std::vector<double> weights;

  /// Parses "REGEX=A,B". Throws a usage error for anything else.
  static WeightsFor parse(const std::string& rule);
};

/// The settings of a mergekit file that command-line options cannot express.
struct MergeScript {
  std::string digest;  ///< A digest of the file's text.

  /// For each input, the adapter to merge into that input first, or an empty path.
  std::vector<std::filesystem::path> adapters;
  std::filesystem::path bases_adapter;  ///< The adapter to merge into the base first, if any.

  /// The method applies to the inputs themselves, and the base supplies only the output's layout.
  bool ignores_base = false;

  /// Returns the settings for the tensor `name`. `depth` is the position of the tensor's layer: 0
  /// for the first layer, and 1 for the last.
  std::function<Mixing(const std::string& name, double depth)> mixing_of;
};

/// The dtype that --dtype names.
struct Cast {
  DType dtype;
  std::string text;  ///< As the user wrote it, such as "bf16".
};

struct Recipe {
  /// Which checkpoints are averaged.
  struct Inputs {
    Selection selection;
    std::vector<AveragedInput> fixed;  ///< An earlier result's inputs, which replace the selection.

    /// Which input supplies everything that is not averaged. Empty for the format's default.
    std::optional<Donor> donor;
  };

  /// How the inputs' weights are chosen.
  struct Weighing {
    std::vector<double> listed;  ///< One weight for each input. If not empty, overrides `rule`.
    Weighting rule;
    std::vector<double> input_widths;
    bool normalize = true;
    bool sum_in_float64 = false;
  };

  /// Which tensors are averaged, and how they are matched between the inputs.
  struct Tensors {
    std::vector<std::string> keys;  ///< Empty to detect where the weights are.
    std::vector<Pattern> include;
    std::vector<Pattern> exclude;
    bool align = false;
    std::vector<Rename> renames;
    std::optional<Integers> integers;  ///< Empty for the format's default.
    Lora lora = Lora::factors;
    Missing missing = Missing::donor;

    /// An EMA keeps the donor's values even where the framework's loader prefers it, as it does
    /// under fairseq's script.
    bool leaves_ema = false;

    /// The output is a running average, which the next step will read as an input. Small updates
    /// would round away in 16 bits, so narrower tensors are widened to float32.
    bool accumulates = false;

    /// The user passed another tool's flags, so the result must match that tool's. Every tensor of
    /// the model is averaged, even a mask, and no other set of weights is averaged.
    bool imitates_tool = false;

    /// Whether the user chose the tensors, by --key, --include or --exclude.
    [[nodiscard]] bool are_chosen() const {
      return !keys.empty() || !include.empty() || !exclude.empty();
    }
  };

  /// How the inputs are combined, if not by one weighted sum.
  struct Merging {
    std::filesystem::path base;
    Method method = Method::mean;
    std::optional<double> density;
    std::optional<double> scale;
    std::optional<int64_t> seed;
    std::vector<WeightsFor> weights_for;
    std::shared_ptr<const MergeScript> script;  ///< If set, overrides the weights and densities.

    /// Set for a ring or a search, which start with a single checkpoint. Every method then returns
    /// that checkpoint unchanged.
    bool allows_one_input = false;

    [[nodiscard]] bool is_one_sum() const { return method == Method::mean && weights_for.empty(); }
  };

  /// The form of the output.
  struct Output {
    OutputFormat format = OutputFormat::same;
    std::optional<Cast> cast;
    bool drop_optimizer = false;
    std::optional<uint64_t> max_shard_size;  ///< Empty unless it differs from the default.
    bool for_inference = false;              ///< Implies `drop_optimizer`, which is set too.
  };

  /// How the work is carried out. Nothing here changes a byte of the output.
  struct Execution {
    RunOptions run;
    bool overwrite = false;
    bool dry_run = false;
    std::optional<Part> part;
  };

  Inputs inputs;
  Weighing weighing;
  Tensors tensors;
  Merging merging;
  Output output;
  Execution execution;
  Diagnostics warnings;  ///< About options that have no effect beside others.

  /// Returns text that differs between two recipes if they make different models from the same
  /// inputs and weights. Stored scores, finished parts and running averages are valid only under
  /// the digest that they were made with, so the text for a released option must never change.
  ///
  /// `output_path` is needed because its suffix can choose the format.
  [[nodiscard]] std::string digest(const std::filesystem::path& output_path) const;
};

/// Checks and parses `options`. Throws a usage error, before any file is touched, if an option is
/// malformed or two options do not go together. `context` names the command and its own options, as
/// in {"a ring", "--running"}.
Recipe resolve(const AverageOptions& options, const OptionNames& context = {});

}  // namespace ckavg
