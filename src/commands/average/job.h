#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "ckavg/average.h"
#include "model/arithmetic.h"
#include "engine/engine.h"
#include "formats/writer.h"
#include "model/provenance.h"
#include "plan/plan.h"
#include "publish/destination.h"
#include "select/selection.h"

namespace ckavg {

/// The fixed inputs if there are any, and otherwise what the selection gives.
Choice choose_inputs(const std::vector<std::filesystem::path>& inputs,
                     const AverageOptions& options);

/// Where a job departs from the usual ways, mostly to match a tool that ckavg replaces.
struct Departures {
  /// In place of the one that the options choose.
  std::function<Writer(const Checkpoint& donor)> writer;

  /// An EMA stays the donor's, even where the framework's loader prefers it.
  bool leaves_ema = false;

  /// An input is a running average, which the output will be in its turn.
  bool accumulates = false;
};

/// One average. Constructing it opens the inputs and finds every mismatch, and writes nothing.
class Job {
 public:
  /// `options` must outlive the job. The suffix of `output` may decide the format. It can be empty,
  /// for a caller that names the output after the writer's suffix.
  Job(const Choice& choice, const AverageOptions& options, const std::filesystem::path& output,
      const Departures& departures = {});

  /// Lays out, checks the destination and then, unless this is a dry run, writes and publishes.
  AverageResult publish(const std::filesystem::path& output);

  // The steps of `publish`, for callers that take them apart.

  /// A folder's last file is its record, which so far only lists the others.
  Layout lay_out(const std::filesystem::path& output);

  /// This fills in the rest of `publication`.
  Destination check_destination(const Layout& layout, Publication publication = {});

  void write(Layout& layout, const OpenSink& open_sink);

  /// Writes all of the layout, and completes a folder's record. If `layout` asks for checksums, as
  /// a folder's does, this gives what each file holds.
  Contents write_whole(Layout& layout, Draft& draft);

  /// Adds to the result's warnings and notes.
  void report(const Diagnostics& found);

  /// The donor's weights, averaged or kept, without the rest of it.
  [[nodiscard]] std::vector<NamedValue> weights_alone() const;

  /// The keys of what is averaged beside the model.
  [[nodiscard]] std::span<const std::string> further_keys() const {
    return std::span(plan_.keys).subspan(plan_.weights.keys.size());
  }

  [[nodiscard]] const std::vector<CheckpointPtr>& inputs() const { return inputs_; }
  [[nodiscard]] const AverageResult& result() const { return result_; }
  [[nodiscard]] const Checkpoint& donor() const { return *inputs_[result_.donor]; }
  [[nodiscard]] const std::vector<double>& weights_before_scaling() const { return weights_; }
  [[nodiscard]] const Writer& writer() const { return writer_; }

 private:
  std::vector<Facts> open_inputs(const Choice& choice);
  void open_optimizers();
  void check_choice(const Choice& choice, const std::vector<Facts>& facts);
  void set_weights(const std::vector<Facts>& facts);
  void count_tensors();
  [[nodiscard]] bool drops_optimizer() const {
    return options_.drop_optimizer || plan_.outdates_optimizer;
  }

  const AverageOptions& options_;
  Choice choice_;
  std::vector<CheckpointPtr> inputs_;
  std::vector<double> weights_;
  Arithmetic arithmetic_;
  Writer writer_;
  Plan plan_;
  AverageResult result_;
};

}  // namespace ckavg
