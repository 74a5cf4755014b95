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

/// Throws unless `output` is named and its store can be written to.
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

  /// The suffix of `output` may decide the format. `output` can be empty, for a caller that names
  /// the output after the writer's suffix. `own_writer`, if set, replaces the recipe's format.
  Job(const Choice& choice, Recipe recipe, const std::filesystem::path& output,
      const ChooseWriter& own_writer = {});

  /// Lays out, checks the destination and then, unless this is a dry run, writes and publishes.
  AverageResult publish(const std::filesystem::path& output);

  // The steps of `publish`, for callers that do more between them.

  /// A folder's last file is its record, which lists the other files but lacks their checksums.
  Layout lay_out(const std::filesystem::path& output);

  /// Throws if the output may not replace what is in its place. The job fills in the names, the
  /// inputs and `overwrite` of `publication`.
  Destination check_destination(const Layout& layout, Publication publication = {});

  void write(Layout& layout, const OpenSink& open_sink);

  /// Writes all of the layout into `draft`, and completes a folder's record. Returns the size and
  /// the checksum of each file that asks for a checksum, as a folder's files do.
  Contents write_whole(Layout& layout, Draft& draft);

  /// Adds to the result's warnings and notes.
  void report(const Diagnostics& found);

  /// The model's tensors, averaged or kept, without the rest of the donor.
  [[nodiscard]] std::vector<NamedValue> weights_alone() const;

  /// Text that changes when the base's files do, for a digest. Empty if there is no base.
  [[nodiscard]] std::string describe_base() const;

  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] const Checkpoint& donor() const {
    return inputs_.base.model ? *inputs_.base.model : *inputs_.checkpoints[inputs_.donor];
  }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Writer& writer() const { return writer_; }
  [[nodiscard]] const AverageResult& result() const { return result_; }

 private:
  void plan_average(const InputWeights& weights, const std::filesystem::path& output);
  void plan_merge_into_base(const InputWeights& weights, const std::filesystem::path& output);

  Recipe recipe_;
  OpenInputs inputs_;
  Writer writer_;
  Plan plan_;
  AverageResult result_;
};

}  // namespace ckavg
