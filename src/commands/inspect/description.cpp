#include "commands/inspect/description.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "commands/average/result.h"
#include "commands/ring/ring_state.h"
#include "formats/open.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "plan/tensor_sets.h"
#include "select/listed.h"
#include "select/names.h"
#include "select/run.h"
#include "select/scores.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> other_keys(const Checkpoint& checkpoint, const Weights& weights) {
  if (weights.items.empty()) return keys_where(checkpoint.entries, looks_like_weight);
  std::vector<bool> taken(checkpoint.entries.size());
  for (const Weights::Item& item : weights.items) taken[item.entry] = true;
  return other_weight_keys(checkpoint.entries, taken);
}

OrderedJson describe_entry(const Entry& entry, std::string_view role) {
  const Tensor* tensor = entry.tensor();
  return {{"name", entry.name},
          {"role", role},
          {"dtype", tensor != nullptr ? std::string(name_of(tensor->dtype()))
                                      : std::get<Opaque>(entry.data).what},
          {"shape", tensor != nullptr ? OrderedJson(tensor->shape()) : OrderedJson()},
          {"bytes", entry.bytes()}};
}

void add_tensors(const Checkpoint& checkpoint, const Weights& weights,
                 const Classification& classes, OrderedJson& description) {
  std::vector<std::string> roles;
  for (const Entry& entry : checkpoint.entries) {
    roles.emplace_back(entry.role == Role::optimizer ? "optimizer" : "other");
  }
  for (const Weights::Item& item : weights.items) roles[item.entry] = "weights";
  std::vector<TensorSet> sets;
  for (const ClassifiedSet& set : classes.sets) {
    sets.push_back(describe_set(set));
    for (const size_t i : set.entries) {
      if (set.role == Role::optimizer) roles[i] = "optimizer";
    }
  }
  description["sets"] = to_json(sets);
  for (OrderedJson& set : description["sets"]) set.erase("averaged");

  std::map<std::string, uint64_t> bytes = {{"weights", 0}, {"optimizer", 0}, {"other", 0}};
  std::vector<std::vector<std::string>> views;
  std::unordered_map<std::string, size_t> view_numbers;
  OrderedJson tensors = OrderedJson::array();
  for (size_t i = 0; i < roles.size(); ++i) {
    const Entry& entry = checkpoint.entries[i];
    tensors.push_back(describe_entry(entry, roles[i]));
    const std::string identity =
        entry.tensor() != nullptr && entry.bytes() > 0 ? entry.tensor()->identity() : entry.name;
    const auto [view, is_new] = view_numbers.emplace(identity, views.size());
    if (is_new) views.emplace_back();
    views[view->second].push_back(entry.name);
    if (is_new) bytes[roles[i]] += entry.bytes();
  }
  bytes["optimizer"] += checkpoint.optimizer_file_bytes;
  std::erase_if(views, [](const auto& names) { return names.size() < 2; });
  description["bytes"] = bytes;
  description["ties"] = views;
  description["tensors"] = std::move(tensors);
}

OrderedJson framework_of(const Profile& profile) {
  return profile.is_known() ? OrderedJson(profile.name) : OrderedJson();
}

OrderedJson describe_checkpoint(const fs::path& path, const CheckpointPtr& checkpoint) {
  const Metadata& metadata = checkpoint->metadata;
  Facts facts = read_facts(path, metadata);
  facts.metrics.merge(read_name(base_name(path), *facts.profile).metrics);
  const Weights weights = find_evident_model(*checkpoint);
  const Classification classes = classify(*checkpoint);
  OrderedJson description = {
      {"path", path.native()},
      {"format", checkpoint->format.name},
      {"framework", framework_of(*facts.profile)},
      {"step", or_null(step_of(path, facts))},
      {"epoch", or_null(facts.epoch)},
      {"metrics", facts.metrics},
      {"keys", weights.keys},
      {"other_keys", other_keys(*checkpoint, weights)},
      {"record",
       metadata.provenance.empty() ? OrderedJson() : OrderedJson(parse_json(metadata.provenance))}};
  add_tensors(*checkpoint, weights, classes, description);
  return description;
}

// The averages that a ring has saved in this folder, if a ring uses it.
OrderedJson describe_averages(const fs::path& folder) {
  OrderedJson averages = OrderedJson::array();
  const fs::path file = folder / RingState::kFileName;
  if (!is_file(file)) return averages;
  const RingState state =
      in_file(file.native(), [&] { return RingState::parse(read_small_file(file)); });
  for (const Tracked& item : state.averages) {
    const fs::path path = folder / item.path.filename();
    if (!is_taken(path)) continue;
    const auto [epoch, offset] = item.position;
    averages.push_back({{"path", path.native()},
                        {"epoch", epoch},
                        {"offset", offset == Position::kEnd ? OrderedJson() : OrderedJson(offset)},
                        {"status", name_of(item.status)},
                        {"score", or_null(item.score)}});
  }
  return averages;
}

OrderedJson describe_run(const fs::path& path, const Selection& selection) {
  CheckpointCache cache;
  Run run = scan_run({path}, {.pattern = selection.pattern}, cache);
  add_all_scores(run, selection.metrics_from);
  OrderedJson checkpoints = OrderedJson::array();
  for (const Member& member : run.members) {
    checkpoints.push_back(
        {{"path", member.path.native()},
         {"step", or_null(member.step)},
         {"epoch", or_null(member.epoch())},
         {"metrics", member.facts.metrics},
         {"metric_sources", member.score_sources},
         {"problem", member.problem ? OrderedJson(member.problem->what()) : OrderedJson()}});
  }
  for (const Member& member : run.unplaced) run.pass_over(member, "what has no known step");
  for (const Member& member : run.outsiders) run.pass_over(member, "what is not one of the series");
  AverageResult said;
  report_in(said, run.findings(), {});
  report_in(said, run.doubts, {});
  return {{"path", path.native()},
          {"format", "run"},
          {"framework", framework_of(*run.profile)},
          {"checkpoints", checkpoints},
          {"notes", said.notes},
          {"warnings", said.warnings},
          {"diagnostics", to_json(said.diagnostics)},
          {"averages", describe_averages(path)}};
}

}  // namespace

OrderedJson describe(const fs::path& named, const Selection& selection) {
  const fs::path path = as_input(named);
  if (!is_folder(path)) return describe_checkpoint(path, open_checkpoint(path));
  const bool is_named_as_checkpoint =
      read_name(base_name(path), {}).kind == Name::Kind::numbered || is_own_output(path);
  // A ring's folder that holds one safetensors file would pass for a model's folder.
  const bool is_of_ring = is_file(path / RingState::kFileName);
  if (!selection.pattern.empty() || is_of_ring ||
      !(looks_like_checkpoint(path) || (is_named_as_checkpoint && is_checkpoint_tree(path)))) {
    return describe_run(path, selection);
  }
  try {
    // A trainer's folder may hold both the final model and the run's checkpoints. Such a folder is
    // described as a run.
    const CheckpointPtr checkpoint = open_checkpoint(path);
    const bool is_run =
        !checkpoint->inner_checkpoints.empty() && checkpoint->metadata.provenance.empty();
    if (!is_run) return describe_checkpoint(path, checkpoint);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::selection)
      throw;  // A selection error means that the files are not shards of one model.
  }
  return describe_run(path, selection);
}

}  // namespace ckavg
