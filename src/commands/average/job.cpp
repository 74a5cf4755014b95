#include "commands/average/job.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/result.h"
#include "commands/average/weighting.h"
#include "formats/open.h"
#include "os/parallel.h"
#include "plan/identities.h"
#include "plan/masters.h"
#include "publish/folder_record.h"
#include "select/listed.h"
#include "select/sparing.h"
#include "select/stored_averages.h"
#include "store/files.h"

namespace ckavg {

namespace {

namespace fs = std::filesystem;

bool has_weights(const std::vector<AveragedInput>& inputs) {
  return std::ranges::any_of(inputs, [](const AveragedInput& input) { return input.weight != 0; });
}

Choice choose_for_weighting(const std::vector<fs::path>& inputs, const AverageOptions& options) {
  const Weighting::Kind kind = Weighting::parse(options.weighting).kind;
  if (kind == Weighting::Kind::interval && !inputs.empty() && selects(options.selection)) {
    return choose_interval(inputs, options.selection);
  }
  if (kind == Weighting::Kind::posthoc && inputs.size() == 1 &&
      is_folder(as_input(inputs.front()))) {
    Choice snapshots = choose_snapshots(as_input(inputs.front()), options.selection);
    if (!snapshots.inputs.empty()) return snapshots;
  }
  return choose(inputs, options.selection);
}

}  // namespace

Choice choose_inputs(const std::vector<fs::path>& inputs, const AverageOptions& options) {
  if (options.fixed_inputs.empty()) return choose_for_weighting(inputs, options);
  Choice choice;
  for (const AveragedInput& input : options.fixed_inputs) {
    if (input.rank >= options.fixed_inputs.size()) {
      fail(ErrorKind::usage, "an input's rank is beyond their count");
    }
    choice.inputs.push_back({as_input(input.path), input.rank, input.step});
  }
  return choice;
}

Job::Job(const Choice& choice, const AverageOptions& options, const fs::path& output,
         const Departures& departures)
    : options_(options), choice_(choice) {
  report(choice.diagnostics);
  if (!options.weights.empty() && options.weights.size() != choice.inputs.size()) {
    fail(ErrorKind::usage, "--weights gives {} for {}", count_of(options.weights.size(), "weight"),
         count_of(choice.inputs.size(), "input"));
  }
  set_weights(open_inputs(choice));
  writer_ =
      departures.writer ? departures.writer(donor()) : choose_writer(donor(), options, output);
  const AveragedSets whole =
      departures.leaves_ema ? AveragedSets::model : AveragedSets::model_and_copy;
  if (writer_.keeps_the_rest && !departures.leaves_ema && keeps_masters(donor(), options)) {
    open_optimizers();
  }
  const Summing sum{
      .arithmetic = std::make_shared<Arithmetic>(arithmetic_),
      .of_running_means = Weighting::parse(options.weighting).kind == Weighting::Kind::interval,
      .accumulates = departures.accumulates};
  plan_ = make_plan(inputs_, result_.donor, options,
                    writer_.keeps_the_rest ? whole : AveragedSets::weights_alone, sum);
  report(plan_.diagnostics);
  result_.keys = plan_.keys;
  result_.other_keys = plan_.other_keys;
  for (size_t i = 0; i < inputs_.size(); ++i) result_.inputs[i].distance = plan_.distances[i];
}

void Job::set_weights(const std::vector<Facts>& facts) {
  const Weighting weighting = Weighting::parse(options_.weighting);
  weights_ = options_.weights;
  bool normalize = options_.normalize;
  // A plan has the steps of its inputs, but not that of the checkpoint before them.
  const bool follows_plan = options_.weighting.empty() || !weighting.goes_by_position();
  if (weights_.empty() && follows_plan && has_weights(options_.fixed_inputs)) {
    for (const AveragedInput& input : options_.fixed_inputs) weights_.push_back(input.weight);
    // Scaling weights that already sum to 1 could change their last bits.
    normalize = normalize && std::abs(std::reduce(weights_.begin(), weights_.end()) - 1) >= 1e-12;
  } else if (weights_.empty()) {
    for (size_t i = 0; i < inputs_.size(); ++i) choice_.inputs[i].step = result_.inputs[i].step;
    Diagnostics found;
    weights_ = weigh(choice_, facts, options_, found);
    report(found);
  }
  arithmetic_ = Arithmetic::weighted(weights_, normalize);
  arithmetic_.sum_in_float64 = options_.accumulate_float64 || weighting.subtracts();
  for (size_t i = 0; i < inputs_.size(); ++i) result_.inputs[i].weight = arithmetic_.share(i);
}

std::vector<Facts> Job::open_inputs(const Choice& choice) {
  inputs_.resize(choice.inputs.size());
  std::vector<Facts> facts(inputs_.size());
  if (options_.metadata_from == Donor::last) result_.donor = inputs_.size() - 1;
  // Only the donor's optimizer matters, unless a key leads into it.
  const auto open = [&](uint64_t i, unsigned /*thread*/ = 0) {
    const bool whole = i == result_.donor || !options_.keys.empty();
    inputs_[i] = open_checkpoint(choice.inputs[i].path, whole ? Scope::whole : Scope::weights,
                                 options_.part ? Opening::lazy : Opening::eager);
    facts[i] = read_facts(choice.inputs[i].path, inputs_[i]->metadata);
    if (facts[i].profile->check != nullptr) facts[i].profile->check(*inputs_[i]);
  };
  const bool waits = std::ranges::any_of(
      choice.inputs, [](const Choice::Input& input) { return store_of(input.path).is_remote(); });
  parallel_for(inputs_.size(), thread_count(waits ? kOpenedAtOnce : options_.run.threads), open,
               [&] { check_interrupt(options_.run); });

  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Choice::Input& input = choice.inputs[i];
    result_.inputs.push_back({.path = input.path,
                              .step = input.step ? input.step : step_of(input.path, facts[i]),
                              .rank = input.rank});
    report(inputs_[i]->diagnostics);
  }
  report(check_identities(inputs_));
  if (!options_.metadata_from && donor().format.donor_is_newest) {
    const auto newest = std::ranges::max_element(
        result_.inputs, {},
        [](const AveragedInput& input) { return std::pair(input.step, input.rank); });
    result_.donor = static_cast<size_t>(newest - result_.inputs.begin());
    if (!donor().format.donor_is_newest) open(result_.donor);
  }
  result_.framework = facts[result_.donor].profile->name;
  check_choice(choice, facts);
  return facts;
}

void Job::open_optimizers() {
  const auto open = [&](uint64_t i, unsigned /*thread*/) {
    if (i == result_.donor) return;
    inputs_[i] = open_checkpoint(inputs_[i]->path, Scope::whole,
                                 options_.part ? Opening::lazy : Opening::eager);
  };
  parallel_for(inputs_.size(), thread_count(options_.run.threads), open,
               [&] { check_interrupt(options_.run); });
}

void Job::check_choice(const Choice& choice, const std::vector<Facts>& facts) {
  const Weighting weighting = Weighting::parse(options_.weighting);
  const bool by_age = weighting.kind != Weighting::Kind::uniform;
  if (by_age) report(choice.doubts);
  if (!choice.is_listed) return;
  std::vector<CheckpointPtr> oldest_first(inputs_.size());
  std::vector<Facts> their_facts(inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    oldest_first[choice.inputs[i].rank] = inputs_[i];
    their_facts[choice.inputs[i].rank] = facts[i];
  }
  report(check_listed(oldest_first, their_facts, by_age && weighting.goes_by_position()));
}

Layout Job::lay_out(const fs::path& output) {
  const std::string provenance = make_provenance(result_.inputs, choice_.is_per_run);
  Layout layout = writer_.lay_out(plan_.weights, {.values = plan_.values,
                                                  .keys = plan_.keys,
                                                  .drop_optimizer = drops_optimizer(),
                                                  .cast = plan_.cast,
                                                  .provenance = provenance,
                                                  .texts = plan_.texts});
  result_.output_bytes = layout.size();
  if (layout.is_folder()) {
    const std::string listing = with_file_list(provenance, layout.names());
    // The length of the complete record does not depend on the checksums.
    result_.output_bytes += with_contents(listing, contents_of(layout)).size();
    layout.files.push_back(OutputFile::of_bytes(kProvenanceFile, listing));
    for (OutputFile& file : layout.files) file.wants_checksum = true;
  }
  report(layout.diagnostics);
  result_.output = output;
  count_tensors();
  return layout;
}

std::vector<NamedValue> Job::weights_alone() const {
  return named_values(donor(), plan_.weights, plan_.values);
}

void Job::count_tensors() {
  const std::vector<Entry>& entries = donor().entries;
  TensorCounts& counts = result_.tensors;
  counts.averaged = entries.size() - static_cast<size_t>(std::ranges::count(plan_.values, nullptr));
  if (!writer_.keeps_the_rest) {
    counts.averaged =
        static_cast<size_t>(std::ranges::count_if(plan_.weights.items, [&](const auto& item) {
          return plan_.values[item.entry] != nullptr;
        }));
    counts.dropped = entries.size() - plan_.weights.items.size();
  } else if (drops_optimizer()) {
    counts.dropped =
        static_cast<size_t>(std::ranges::count(entries, Role::optimizer, &Entry::role));
  }
  counts.kept = entries.size() - counts.averaged - counts.dropped;
}

AverageResult Job::publish(const fs::path& output) {
  Layout layout = lay_out(output);
  if (!options_.dry_run) store_of(output).recover(output);
  Destination destination = check_destination(layout);
  if (options_.dry_run) return result_;

  const std::unique_ptr<Draft> draft = destination.begin();
  write_whole(layout, *draft);
  destination.publish(*draft);
  report(destination.diagnostics());
  return result_;
}

Destination Job::check_destination(const Layout& layout, Publication publication) {
  publication.names = layout.names();
  publication.overwrite = options_.overwrite;
  for (const CheckpointPtr& input : inputs_) {
    publication.inputs.push_back(input->path);
    std::ranges::copy(input->files, std::back_inserter(publication.inputs));
  }
  // A caller that sets things aside loses no checkpoint, whatever is in its way.
  const bool could_replace_member = !publication.is_expendable;
  Destination destination(result_.output, std::move(publication), options_.run);
  if (could_replace_member) check_spares_run(choice_, result_.output, options_.overwrite);
  report(destination.diagnostics());
  enforce_strictness(result_, options_.run);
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
  enforce_strictness(result_, options_.run);
  const Pacing pacing = {.is_sent_in_parts = store_of(result_.output).is_remote()};
  report(run_engine(layout, open_sink, options_.run, pacing));
  enforce_strictness(result_, options_.run);
}

void Job::report(const Diagnostics& found) { report_in(result_, found, options_.run); }

}  // namespace ckavg
