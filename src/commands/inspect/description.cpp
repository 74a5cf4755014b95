#include "commands/inspect/description.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <unordered_map>

#include "commands/average/result.h"
#include "formats/open.h"
#include "io/input_file.h"
#include "model/weight_keys.h"
#include "select/run.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// A checkpoint with no clear model is still worth looking into.
Weights weights_if_clear(const Checkpoint& checkpoint) {
  try {
    return checkpoint.weights({});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::selection) throw;
    return {};
  }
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

void add_tensors(const Checkpoint& checkpoint, const Weights& weights, OrderedJson& description) {
  std::vector<std::string> roles;
  for (const Entry& entry : checkpoint.entries) {
    roles.emplace_back(entry.role == Role::optimizer ? "optimizer" : "other");
  }
  for (const Weights::Item& item : weights.items) roles[item.entry] = "weights";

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

OrderedJson describe_checkpoint(const fs::path& path) {
  const CheckpointPtr checkpoint = open_checkpoint(path);
  const Metadata& metadata = checkpoint->metadata;
  Facts facts = read_facts(path, metadata);
  facts.metrics.merge(parse_name(base_name(path)).metrics);
  const Weights weights = weights_if_clear(*checkpoint);
  OrderedJson description = {
      {"path", path.native()},
      {"format", checkpoint->format.name},
      {"step", or_null(step_of(path, metadata))},
      {"epoch", or_null(facts.epoch)},
      {"metrics", facts.metrics},
      {"keys", weights.keys},
      {"other_keys", other_weight_keys(checkpoint->entries, weights)},
      {"record",
       metadata.provenance.empty() ? OrderedJson() : OrderedJson(parse_json(metadata.provenance))}};
  add_tensors(*checkpoint, weights, description);
  return description;
}

OrderedJson describe_run(const fs::path& path, const Run& run) {
  OrderedJson checkpoints = OrderedJson::array();
  for (const Member& member : run.members) {
    checkpoints.push_back(
        {{"path", member.path.native()},
         {"step", member.step},
         {"epoch", or_null(member.name.epoch ? member.name.epoch : member.facts.epoch)},
         {"metrics", member.facts.metrics},
         {"problem", member.problem ? OrderedJson(member.problem->what()) : OrderedJson()}});
  }
  AverageResult said;
  report_in(said, run.diagnostics, {});
  return {{"path", path.native()},      {"format", "run"},
          {"checkpoints", checkpoints}, {"notes", said.notes},
          {"warnings", said.warnings},  {"diagnostics", to_json(said.diagnostics)}};
}

}  // namespace

OrderedJson describe(const fs::path& path, const std::string& pattern) {
  if (!is_folder(path)) return describe_checkpoint(path);
  if (!pattern.empty() || !looks_like_checkpoint(path)) {
    return describe_run(path, scan_run({path}, pattern));
  }
  // A trainer's folder may be both: the final model, and the run beside it.
  const std::vector<std::string> names = list_folder(path);
  const bool has_series = std::ranges::any_of(names, [&](const std::string& name) {
    return parse_name(name).kind == Name::Kind::numbered;
  });
  if (has_series && read_metadata(path).provenance.empty()) {
    return describe_run(path, scan_run({path}, pattern));
  }
  try {
    return describe_checkpoint(path);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::selection) throw;
    return describe_run(path, scan_run({path}, pattern));  // Its files are not shards of one model.
  }
}

}  // namespace ckavg
