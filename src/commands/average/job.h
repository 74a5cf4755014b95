#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "ckavg/average.h"
#include "commands/average/inputs.h"
#include "commands/average/weighing.h"
#include "engine/engine.h"
#include "formats/writer.h"
#include "model/provenance.h"
#include "plan/plan.h"
#include "publish/destination.h"

namespace ckavg {

/// Throws if `output` is empty, or is a URL that cannot be written to.
void check_named(const std::filesystem::path& output);

/// Takes one average through its steps, and collects what each step reports in the result:
///
///   open (inputs.h), weigh (weighing.h), plan (plan/plan.h)    in the constructor
///   lay out (output.h), write (engine/engine.h), publish       in `publish`
///
/// The constructor writes nothing, and throws for every mismatch between the inputs.
class Job {
 public:
  using ChooseWriter = std::function<Writer(const Checkpoint& donor)>;

  /// The suffix of `output` may decide the format. `output` may be empty, for a caller that chooses
  /// the name later, from `writer().suffix`. `own_writer`, if set, overrides the recipe's format.
  Job(const Choice& choice, Recipe recipe, const std::filesystem::path& output,
      const ChooseWriter& own_writer = {});

  /// Lays out, checks the destination and then, unless this is a dry run, writes and publishes.
  AverageResult publish(const std::filesystem::path& output);

  // The steps of `publish`, for callers that do more between them.

  /// Returns the layout of the output. In a folder, the last file is the record (ckavg.json), which
  /// lists the other files but does not have their checksums yet.
  Layout lay_out(const std::filesystem::path& output);

  /// Throws if the output may not replace what is at its path. The job fills in `names`, `inputs`
  /// and `overwrite` of `publication`.
  Destination check_destination(const Layout& layout, Publication publication = {});

  /// Runs the engine on `layout`. Throws if there is a warning under --strict.
  void write(Layout& layout, const OpenSink& open_sink);

  /// Writes every file of `layout` into `draft` (the unpublished output), and adds the checksums to
  /// a folder's record. Returns the size and the checksum of each file that has `wants_checksum`
  /// set, as all of a folder's files do.
  Contents write_whole(Layout& layout, Draft& draft);

  /// Adds `found` to the result's warnings and notes.
  void report(const Diagnostics& found);

  /// Returns the model's tensors, averaged or kept, without the rest of the donor.
  [[nodiscard]] std::vector<NamedValue> weights_alone() const;

  /// Returns text for a digest, which changes whenever the files of the base or of an adapter named
  /// beside a model change. Empty if there is no base.
  [[nodiscard]] std::string describe_base() const;

  [[nodiscard]] const Recipe& recipe() const { return recipe_; }

  /// Returns the checkpoint that supplies everything that is not averaged: the base, if there is
  /// one.
  [[nodiscard]] const Checkpoint& donor() const {
    return inputs_.base.model ? *inputs_.base.model : *inputs_.checkpoints[inputs_.donor];
  }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Writer& writer() const { return writer_; }
  [[nodiscard]] const AverageResult& result() const { return result_; }

 private:
  void plan_average(const InputWeights& weights);
  void plan_merge_into_base(const InputWeights& weights, const std::filesystem::path& output);

  Recipe recipe_;
  OpenInputs inputs_;
  Writer writer_;
  Plan plan_;
  AverageResult result_;
};

}  // namespace ckavg
