#include "commands/average/job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/output.h"
#include "commands/average/result.h"
#include "commands/average/weighing.h"
#include "merge/omitted_names.h"
#include "plan/masters.h"
#include "publish/folder_record.h"
#include "publish/inventory.h"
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

// Adds the base and the merge settings to the provenance JSON, unless the output is a plain
// average.
std::string with_merging(const std::string& provenance, const fs::path& base,
                         const Recipe::Merging& merging) {
  if (base.empty() && merging.is_one_sum()) return provenance;
  OrderedJson record = OrderedJson::parse(provenance);
  record["base"] = base.empty() ? OrderedJson() : OrderedJson(base_name(base));
  record["method"] = name_of(merging.method);
  if (merging.density) record["density"] = *merging.density;
  if (merging.scale) record["scale"] = *merging.scale;
  if (drops_at_random(merging.method)) record["seed"] = merging.seed.value_or(0);
  for (const auto& [pattern, weights] : merging.weights_for)
    record["weights_for"].push_back({{"pattern", pattern.expression()}, {"weights", weights}});
  return to_text(record);
}

Mixing usual_mixing(const InputWeights& weights) {
  return {.weights = weights.unscaled, .normalize = weights.normalize};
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
  inputs_ = open_inputs(asks_for_folder(output) && !own_writer && recipe_.merging.base.empty()
                            ? with_whole_trees(choice)
                            : choice,
                        recipe_);
  report(inputs_.diagnostics);

  const InputWeights weights = weigh_inputs(inputs_, recipe_);
  report(weights.diagnostics);

  // No inference server loads a checkpoint with one file for each rank, so such a checkpoint is
  // gathered into safetensors.
  const bool is_served =
      recipe_.output.for_inference || (inputs_.base.model && donor().format.loads_only_whole);
  const bool is_gathered =
      is_served && donor().format.is_sharded && recipe_.output.format == OutputFormat::same;
  writer_ =
      own_writer
          ? own_writer(donor())
          : choose_writer(donor(), is_gathered ? OutputFormat::safetensors : recipe_.output.format,
                          recipe_.output.max_shard_size, output);
  if (inputs_.base.model) {
    plan_merge_into_base(weights, output);
  } else {
    plan_average(weights);
    if (!plan_.texts.empty() && !is_folder(donor().path) && !own_writer)
      writer_ = adapter_folder_writer(donor(), output);
  }
  report(plan_.diagnostics);

  result_.base = inputs_.base.model ? donor().path : fs::path();
  result_.method = recipe_.merging.method;
  result_.mixes = plan_.mixes;
  result_.inputs = describe_inputs(inputs_.choice, weights, plan_);
  // A mergekit file may give each tensor its own weights. Report the weights that the most tensors
  // share.
  if (recipe_.merging.script && !plan_.mixes.empty()) {
    const TensorMix& usual = *std::ranges::max_element(
        plan_.mixes, {}, [](const TensorMix& mix) { return mix.names.size(); });
    const double divisor = Mixing{.weights = usual.weights, .normalize = usual.normalize}.divisor();
    for (size_t i = 0; i < usual.weights.size(); ++i) {
      result_.inputs[i].unscaled_weight = usual.weights[i];
      result_.inputs[i].weight = usual.weights[i] / divisor;
    }
  }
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

void Job::plan_average(const InputWeights& weights) {
  const AveragedSets sets = !writer_.keeps_the_rest      ? AveragedSets::weights_alone
                            : recipe_.tensors.leaves_ema ? AveragedSets::model
                                                         : AveragedSets::all;
  Mixer mixer(recipe_, usual_mixing(weights));
  if (sets == AveragedSets::all && keeps_masters(donor(), recipe_)) {
    reopen_with_optimizers(inputs_, recipe_);
  }
  plan_ = make_plan(inputs_.checkpoints, inputs_.donor, recipe_, weights.arithmetic, sets,
                    order_within_run(inputs_));
  if (!recipe_.merging.is_one_sum())
    apply_mixings(inputs_.checkpoints, recipe_, *weights.arithmetic, std::move(mixer), plan_);
}

void Job::plan_merge_into_base(const InputWeights& weights, const fs::path& output) {
  plan_ =
      plan_merge(inputs_.base, inputs_.ingredients, recipe_, Mixer(recipe_, usual_mixing(weights)));
  // The base's optimizer state belongs to another training, so it is dropped, except in TensorFlow,
  // Keras and NumPy files, which cannot leave it out.
  const Format& format = donor().format;
  plan_.outdates_optimizer = !format.keeps_integers && !format.loads_only_whole;
  if (writer_.keeps_the_rest && !plan_.grown_model.empty())
    writer_ = grown_model_writer(donor(), recipe_.output.max_shard_size, output,
                                 plan_.grown_model.back().name);
}

std::string Job::describe_base() const {
  if (!inputs_.base.model) return "";
  std::vector<CheckpointPtr> all = {inputs_.base.model, inputs_.base.adapter};
  for (const auto& [model, adapter] : inputs_.ingredients) all.push_back(model ? adapter : nullptr);
  std::erase(all, nullptr);
  std::string text = " base";
  for (const CheckpointPtr& checkpoint : all) {
    const Inventory files(checkpoint->path);
    text += fmt::format(" {}@{}", files.bytes(), files.modified());
  }
  return text;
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
  if (recipe_.output.format == OutputFormat::state_dict)
    plan_.grown_model = with_omitted_names(weights_alone(), donor());
  PlannedOutput planned =
      lay_out_output(donor(), plan_, writer_, recipe_,
                     with_merging(make_provenance(result_.inputs, inputs_.choice.is_per_run),
                                  result_.base, recipe_.merging));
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
  std::vector<CheckpointPtr> read = inputs_.checkpoints;
  read.insert(read.end(), {inputs_.base.model, inputs_.base.adapter});
  for (const Ingredient& ingredient : inputs_.ingredients) read.push_back(ingredient.adapter);
  std::erase(read, nullptr);
  for (const CheckpointPtr& input : read) {
    publication.inputs.push_back(input->path);
    std::ranges::copy(input->files, std::back_inserter(publication.inputs));
  }
  // If the caller sets `is_expendable`, anything else at the output's path is renamed and not
  // replaced, so no checkpoint can be lost.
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
  return plan_.grown_model.empty() ? named_values(donor(), plan_.weights, plan_.values)
                                   : plan_.grown_model;
}

}  // namespace ckavg
