#include "commands/average/job.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/output.h"
#include "commands/average/result.h"
#include "commands/average/weighing.h"
#include "plan/masters.h"
#include "publish/folder_record.h"
#include "select/sparing.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

std::vector<AveragedInput> describe_inputs(const Choice& choice, const InputWeights& weights,
                                           const Plan& plan) {
  std::vector<AveragedInput> described;
  for (size_t i = 0; i < choice.inputs.size(); ++i) {
    const Choice::Input& input = choice.inputs[i];
    described.push_back({.path = input.path,
                         .step = input.step,
                         .weight = weights.arithmetic->share(i),
                         .rank = input.rank,
                         .distance = plan.distances[i],
                         .unscaled_weight = weights.unscaled[i],
                         .run = choice.is_per_run ? std::optional(input.run) : std::nullopt});
  }
  return described;
}

}  // namespace

void check_named(const fs::path& output) {
  if (output.empty()) fail(ErrorKind::usage, "no output is named: give -o OUTPUT");
  if (is_url(output)) store_of(output).check_writable(output, Form::file);
}

Job::Job(const Choice& choice, Recipe recipe, const fs::path& output,
         const ChooseWriter& own_writer)
    : recipe_(std::move(recipe)) {
  report(recipe_.warnings);
  report(choice.diagnostics);
  if (const size_t listed = recipe_.weighing.listed.size();
      listed > 0 && listed != choice.inputs.size()) {
    fail(ErrorKind::usage, "--weights gives {} for {}", count_of(listed, "weight"),
         count_of(choice.inputs.size(), "input"));
  }
  inputs_ = open_inputs(asks_for_folder(output) && !own_writer ? with_whole_trees(choice) : choice,
                        recipe_);
  report(inputs_.diagnostics);

  const InputWeights weights = weigh_inputs(inputs_, recipe_);
  report(weights.diagnostics);

  writer_ = own_writer ? own_writer(donor())
                       : choose_writer(donor(), recipe_.output.format,
                                       recipe_.output.max_shard_size, output);
  const AveragedSets sets = !writer_.keeps_the_rest      ? AveragedSets::weights_alone
                            : recipe_.tensors.leaves_ema ? AveragedSets::model
                                                         : AveragedSets::all;
  if (sets == AveragedSets::all && keeps_masters(donor(), recipe_)) {
    reopen_with_optimizers(inputs_, recipe_);
  }
  plan_ = make_plan(inputs_.checkpoints, inputs_.donor, recipe_, weights.arithmetic, sets,
                    order_within_run(inputs_));
  report(plan_.diagnostics);
  if (!plan_.texts.empty() && !is_folder(donor().path))
    writer_ = adapter_folder_writer(donor(), output);

  result_.inputs = describe_inputs(inputs_.choice, weights, plan_);
  result_.donor = inputs_.donor;
  result_.framework = inputs_.facts[inputs_.donor].profile->name;
  result_.weighting = weights.origin;
  result_.keys = plan_.keys;
  result_.other_keys = plan_.other_keys;
  result_.sets = plan_.sets;
  for (const Choice::Input& input : inputs_.choice.inputs) {
    if (input.score) result_.scores.push_back(*input.score);
  }
}

AverageResult Job::publish(const fs::path& output) {
  const bool is_dry_run = recipe_.execution.dry_run;
  Layout layout = lay_out(output);
  if (!is_dry_run) store_of(output).recover(output);
  Destination destination = check_destination(layout);
  if (is_dry_run) return result_;

  const std::unique_ptr<Draft> draft = destination.begin();
  write_whole(layout, *draft);
  destination.publish(*draft);
  report(destination.diagnostics());
  return result_;
}

Layout Job::lay_out(const fs::path& output) {
  PlannedOutput planned = lay_out_output(
      donor(), plan_, writer_, recipe_, make_provenance(result_.inputs, inputs_.choice.is_per_run));
  report(planned.layout.diagnostics);
  result_.output = output;
  result_.output_bytes = planned.bytes;
  result_.tensors = planned.tensors;
  return std::move(planned.layout);
}

Destination Job::check_destination(const Layout& layout, Publication publication) {
  const Recipe::Execution& execution = recipe_.execution;
  publication.names = layout.names();
  publication.overwrite = execution.overwrite;
  for (const CheckpointPtr& input : inputs_.checkpoints) {
    publication.inputs.push_back(input->path);
    std::ranges::copy(input->files, std::back_inserter(publication.inputs));
  }
  // A caller that gives `is_expendable` renames whatever else is in its way, so loses no
  // checkpoint.
  const bool could_replace_checkpoint = !publication.is_expendable;
  Destination destination(result_.output, std::move(publication), execution.run);
  if (could_replace_checkpoint)
    check_spares_run(inputs_.choice, result_.output, execution.overwrite);
  report(destination.diagnostics());
  enforce_strictness(result_, execution.run);
  return destination;
}

Contents Job::write_whole(Layout& layout, Draft& draft) {
  std::string listing;
  if (layout.is_folder()) {
    listing = std::get<RecordPtr>(layout.files.back().ranges.front().content)->read();
    layout.files.pop_back();
  }
  write(layout, [&](const OutputFile& file) { return draft.create(file.name, file.size); });
  Contents contents = contents_of(layout);
  if (!listing.empty()) add_record(listing, contents, draft);
  return contents;
}

void Job::write(Layout& layout, const OpenSink& open_sink) {
  const RunOptions& run = recipe_.execution.run;
  enforce_strictness(result_, run);
  const Pacing pacing = {.is_sent_in_parts = store_of(result_.output).is_remote()};
  report(run_engine(layout, open_sink, run, pacing));
  enforce_strictness(result_, run);
}

void Job::report(const Diagnostics& found) { report_in(result_, found, recipe_.execution.run); }

std::vector<NamedValue> Job::weights_alone() const {
  return named_values(donor(), plan_.weights, plan_.values);
}

}  // namespace ckavg
