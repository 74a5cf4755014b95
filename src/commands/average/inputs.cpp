#include "commands/average/inputs.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/order.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "os/parallel.h"
#include "plan/adapter.h"
#include "plan/identities.h"
#include "select/listed.h"
#include "select/names.h"
#include "select/stored_averages.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

Choice choose_fixed(const Recipe::Inputs& inputs) {
  Choice choice{.is_per_run = inputs.selection.per_run};
  for (const AveragedInput& input : inputs.fixed) {
    if (input.rank >= inputs.fixed.size()) {
      fail(ErrorKind::usage, "an input's rank is beyond their count");
    }
    choice.inputs.push_back({as_input(input.path), input.rank, input.step, input.run.value_or(0)});
    choice.is_per_run = choice.is_per_run || input.run;
  }
  return choice;
}

// Returns the numbered folder, such as "step_100", that is the file's parent or grandparent. If
// there is none, returns the file's parent.
fs::path own_folder_of(const fs::path& file) {
  const auto is_numbered = [](const fs::path& folder) {
    return !folder.empty() && read_name(base_name(folder), {}).kind == Name::Kind::numbered;
  };
  const fs::path folder = file.parent_path();
  return !is_numbered(folder) && is_numbered(folder.parent_path()) ? folder.parent_path() : folder;
}

// With --part, only a share of each input is read, so data files are opened on first use.
CheckpointPtr open_for(const Recipe& recipe, const fs::path& path, Scope scope) {
  return open_checkpoint(path, scope, recipe.execution.part ? Opening::lazy : Opening::eager);
}

void open_base(const Recipe& recipe, OpenInputs& inputs) {
  const auto open = [&](const fs::path& path, Scope scope) -> CheckpointPtr {
    if (path.empty()) return nullptr;
    const CheckpointPtr opened = open_for(recipe, as_input(path), scope);
    inputs.diagnostics.add(opened->diagnostics);
    return opened;
  };
  const MergeScript* script = recipe.merging.script.get();
  inputs.base = {open(recipe.merging.base, Scope::whole),
                 script != nullptr ? open(script->bases_adapter, Scope::weights) : nullptr};
  for (size_t i = 0; i < inputs.checkpoints.size(); ++i) {
    const CheckpointPtr& own = inputs.checkpoints[i];
    const CheckpointPtr adapter =
        script != nullptr ? open(script->adapters[i], Scope::weights) : nullptr;
    inputs.ingredients.push_back(!adapter && is_adapter(*own) ? Ingredient{nullptr, own}
                                                              : Ingredient{own, adapter});
  }
}

// Warns if the inputs' order is uncertain and the weighting depends on that order. Also warns if
// inputs that the user listed seem not to be checkpoints of one model.
Diagnostics check_choice(const OpenInputs& inputs, const Weighting& weighting) {
  const Choice& choice = inputs.choice;
  const bool by_age = weighting.kind != Weighting::Kind::uniform;
  Diagnostics found = by_age ? choice.doubts : Diagnostics();
  if (!choice.is_listed) return found;
  std::vector<CheckpointPtr> oldest_first(choice.inputs.size());
  std::vector<Facts> facts(choice.inputs.size());
  for (size_t i = 0; i < choice.inputs.size(); ++i) {
    oldest_first[choice.inputs[i].rank] = inputs.checkpoints[i];
    facts[choice.inputs[i].rank] = inputs.facts[i];
  }
  found.add(check_listed(oldest_first, facts, by_age && weighting.goes_by_position()));
  return found;
}

}  // namespace

Choice choose_inputs(const std::vector<fs::path>& paths, const Recipe& recipe) {
  if (!recipe.inputs.fixed.empty()) return choose_fixed(recipe.inputs);
  const Selection& selection = recipe.inputs.selection;
  const Weighting::Kind kind = recipe.weighing.rule.kind;
  if (kind == Weighting::Kind::interval && !paths.empty() && selects(selection)) {
    return choose_interval(paths, selection);
  }
  if (kind == Weighting::Kind::posthoc && paths.size() == 1 && is_folder(as_input(paths.front()))) {
    Choice snapshots = choose_snapshots(as_input(paths.front()), selection);
    if (!snapshots.inputs.empty()) return snapshots;
  }
  return choose(paths, selection);
}

Choice with_whole_trees(Choice choice) {
  std::set<fs::path> trees;
  for (Choice::Input& input : choice.inputs) {
    if (input.tree.empty() && is_file(input.path) && paths_of_checkpoint(input.path).size() == 1)
      input.tree = own_folder_of(input.path);
    if (input.tree.empty() || input.tree == choice.run || !trees.insert(input.tree).second ||
        !is_checkpoint_tree(input.tree)) {
      return choice;
    }
  }
  for (Choice::Input& input : choice.inputs) {
    input.path = input.tree;
    if (input.score) input.score->path = input.tree;
  }
  return choice;
}

OpenInputs open_inputs(const Choice& choice, const Recipe& recipe) {
  const size_t count = choice.inputs.size();
  OpenInputs inputs{.checkpoints = std::vector<CheckpointPtr>(count),
                    .facts = std::vector<Facts>(count),
                    .choice = choice,
                    .donor = recipe.inputs.donor == Donor::last ? count - 1 : 0};
  const auto open = [&](uint64_t i, unsigned /*thread*/ = 0) {
    // Only the donor's optimizer is needed, unless --key is given, which may select optimizer
    // state.
    const bool is_whole =
        (i == inputs.donor && recipe.merging.base.empty()) || !recipe.tensors.keys.empty();
    const fs::path& path = choice.inputs[i].path;
    inputs.checkpoints[i] = open_for(recipe, path, is_whole ? Scope::whole : Scope::weights);
    const Facts& facts = inputs.facts[i] = read_facts(path, inputs.checkpoints[i]->metadata);
    if (facts.profile->check != nullptr) facts.profile->check(*inputs.checkpoints[i]);
  };
  const RunOptions& run = recipe.execution.run;
  const bool is_remote = std::ranges::any_of(
      choice.inputs, [](const Choice::Input& input) { return store_of(input.path).is_remote(); });
  parallel_for(count, thread_count(is_remote ? kOpenedAtOnce : run.threads), open,
               [&] { check_interrupt(run); });

  std::vector<Choice::Input>& chosen = inputs.choice.inputs;
  for (size_t i = 0; i < count; ++i) {
    if (!chosen[i].step) chosen[i].step = step_of(chosen[i].path, inputs.facts[i]);
    inputs.diagnostics.add(inputs.checkpoints[i]->diagnostics);
  }
  // A mergekit file may list one model several times, each with another adapter.
  const MergeScript* script = recipe.merging.script.get();
  if (script == nullptr) inputs.diagnostics.add(check_identities(inputs.checkpoints));
  if (!recipe.merging.base.empty()) open_base(recipe, inputs);
  if (script != nullptr) return inputs;
  if (!recipe.inputs.donor && inputs.checkpoints[inputs.donor]->format.donor_is_newest) {
    const auto newest = std::ranges::max_element(
        chosen, {}, [](const Choice::Input& input) { return std::pair(input.step, input.rank); });
    inputs.donor = static_cast<size_t>(newest - chosen.begin());
    // Formats that prefer the newest donor are always opened whole. A new donor in another format
    // may have been opened without its optimizer.
    if (!inputs.checkpoints[inputs.donor]->format.donor_is_newest) open(inputs.donor);
  }
  inputs.diagnostics.add(check_choice(inputs, recipe.weighing.rule));
  return inputs;
}

std::vector<size_t> order_within_run(const OpenInputs& inputs) {
  const std::vector<Choice::Input>& chosen = inputs.choice.inputs;
  if (inputs.choice.is_per_run) return {};
  if (!inputs.choice.run.empty())
    return order_by(chosen.size(), [&](size_t i) { return chosen[i].rank; });
  // Listed inputs count as one run if they are in one folder and all have different known steps.
  std::set<std::optional<int64_t>> steps;
  std::set<fs::path> folders;
  for (const Choice::Input& input : chosen) {
    steps.insert(input.step);
    folders.insert(input.path.parent_path());
  }
  if (folders.size() > 1 || steps.size() < chosen.size() || steps.contains(std::nullopt)) return {};
  return order_by(chosen.size(), [&](size_t i) { return chosen[i].step; });
}

void reopen_with_optimizers(OpenInputs& inputs, const Recipe& recipe) {
  const auto reopen = [&](uint64_t i, unsigned /*thread*/) {
    if (i == inputs.donor) return;
    inputs.checkpoints[i] = open_for(recipe, inputs.checkpoints[i]->path, Scope::whole);
  };
  const RunOptions& run = recipe.execution.run;
  parallel_for(inputs.checkpoints.size(), thread_count(run.threads), reopen,
               [&] { check_interrupt(run); });
}

}  // namespace ckavg
