#pragma once

#include <filesystem>
#include <vector>

#include "ckavg/average.h"
#include "engine/arithmetic.h"
#include "engine/engine.h"
#include "plan/plan.h"
#include "select/selection.h"

namespace ckavg {

/// The fixed inputs if there are any, and otherwise what the selection gives.
Choice choose_inputs(const std::vector<std::filesystem::path>& inputs,
                     const AverageOptions& options);

/// One average. Constructing it opens the inputs and finds every mismatch, and writes nothing.
class Job {
 public:
  /// `options` must outlive the job.
  Job(const Choice& choice, const AverageOptions& options, bool thumt_layout = false);

  /// Lays out, checks the destination and then, unless this is a dry run, writes and publishes.
  AverageResult publish(const std::filesystem::path& output);

  /// The steps of `publish`, for callers with a destination of their own. The output's name may
  /// decide its format.
  Layout lay_out(const std::filesystem::path& output);
  void write(Layout& layout, const OpenSink& open_sink);

  /// Adds to the result's warnings and notes.
  void report(const Diagnostics& found);

  /// The donor's weights, averaged or kept, without the rest of it.
  [[nodiscard]] std::vector<NamedValue> weights_alone() const;

  /// What an output's name should end in: ".pt", ".safetensors", or nothing for a folder.
  [[nodiscard]] std::string_view suffix() const;

  /// Every file and folder that it reads.
  [[nodiscard]] std::vector<std::filesystem::path> input_paths() const;

  [[nodiscard]] const std::vector<CheckpointPtr>& inputs() const { return inputs_; }
  [[nodiscard]] const AverageResult& result() const { return result_; }

 private:
  [[nodiscard]] const Checkpoint& donor() const { return *inputs_[result_.donor]; }
  void open_inputs(const Choice& choice);
  void weigh(const Choice& choice);
  [[nodiscard]] Layout lay_out_for_thumt(const std::string& provenance) const;
  void count_tensors(bool whole_donor);

  const AverageOptions& options_;
  bool thumt_layout_;
  std::vector<CheckpointPtr> inputs_;
  Arithmetic arithmetic_;
  Plan plan_;
  AverageResult result_;
};

}  // namespace ckavg
