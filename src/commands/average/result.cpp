#include "commands/average/result.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "model/mixing.h"

namespace ckavg {
namespace {

Diagnostics read_diagnostics(const Json& fields) {
  Diagnostics found;
  if (fields.contains("diagnostics")) {
    for (const Json& item : fields.at("diagnostics")) {
      const bool is_note = item.at("severity") == name_of(Severity::note);
      found.add({.code = item.at("code"),
                 .severity = is_note ? Severity::note : Severity::warning,
                 .message = item.at("message")});
    }
    return found;
  }
  // The first release stored only the messages.
  for (const std::string note : fields.at("notes")) found.add(Code::earlier_note, "{}", note);
  for (const std::string warning : fields.at("warnings")) {
    found.add(Code::earlier_release, "{}", warning);
  }
  return found;
}

// These lists are not stored in the objects under "inputs", because callers unpack those objects
// field by field and a new field would break them.
OrderedJson describe_weighting(const AverageResult& result) {
  OrderedJson unscaled = OrderedJson::array();
  OrderedJson runs;
  for (const AveragedInput& input : result.inputs) {
    unscaled.push_back(input.unscaled_weight);
    if (input.run) runs.push_back(*input.run);
  }
  return {{"rule", result.weighting}, {"unscaled", unscaled}, {"runs", runs}};
}

// Reads the "weighting" object, which results from earlier releases lack. A list is ignored if its
// length is wrong, as when a user has removed inputs from a file for --inputs-from.
void read_weighting(const Json& weighting, AverageResult& result) {
  result.weighting = text_at(weighting, "rule").value_or("");
  const Json& unscaled = at_path(weighting, "unscaled");
  const Json& runs = at_path(weighting, "runs");
  const size_t count = result.inputs.size();
  for (size_t i = 0; i < count; ++i) {
    if (unscaled.size() == count) result.inputs[i].unscaled_weight = unscaled.at(i);
    if (runs.size() == count) result.inputs[i].run = runs.at(i).get<size_t>();
  }
}

}  // namespace

void report_in(AverageResult& result, const Diagnostics& found, const RunOptions& options) {
  for (const Diagnostic& diagnostic : found.allowing(options.allow)) {
    if (std::ranges::count(result.diagnostics, diagnostic) > 0) continue;
    result.diagnostics.push_back(diagnostic);
    auto& messages = diagnostic.severity == Severity::warning ? result.warnings : result.notes;
    messages.push_back(diagnostic.message);
  }
}

void enforce_strictness(const AverageResult& result, const RunOptions& options) {
  if (options.strict) refuse_warnings(result.diagnostics);
}

OrderedJson to_json(const std::vector<Diagnostic>& diagnostics) {
  OrderedJson list = OrderedJson::array();
  for (const auto& [code, severity, message] : diagnostics) {
    list.push_back({{"code", code}, {"severity", name_of(severity)}, {"message", message}});
  }
  return list;
}

OrderedJson to_json(const std::vector<TensorSet>& sets) {
  OrderedJson list = OrderedJson::array();
  for (const auto& [key, role, reason, tensors, averaged] : sets) {
    list.push_back({{"key", key},
                    {"role", role},
                    {"reason", reason},
                    {"tensors", tensors},
                    {"averaged", averaged}});
  }
  return list;
}

OrderedJson to_json(const AverageResult& result) {
  OrderedJson scores = OrderedJson::array();
  for (const auto& [path, metric, value, source] : result.scores) {
    scores.push_back(
        {{"path", path.native()}, {"metric", metric}, {"value", value}, {"source", source}});
  }
  OrderedJson mixes = OrderedJson::array();
  for (const auto& [names, weights, densities, scale, normalize] : result.mixes) {
    mixes.push_back({{"names", names},
                     {"weights", weights},
                     {"densities", densities},
                     {"scale", scale},
                     {"normalize", normalize}});
  }
  OrderedJson inputs = OrderedJson::array();
  std::vector<size_t> ranks;
  double total = 0;
  for (const AveragedInput& input : result.inputs) {
    ranks.push_back(input.rank);
    total += input.weight;
    inputs.push_back({{"path", input.path.native()},
                      {"step", or_null(input.step)},
                      {"weight", input.weight},
                      {"distance", or_null(input.distance)}});
  }
  const auto [averaged, kept, dropped] = result.tensors;
  return {{"output", result.output.native()},
          {"inputs", inputs},
          {"tensors", {{"averaged", averaged}, {"kept", kept}, {"dropped", dropped}}},
          {"warnings", result.warnings},
          {"donor", result.inputs[result.donor].path.native()},
          {"ranks", ranks},
          {"keys", result.keys},
          {"other_keys", result.other_keys},
          {"notes", result.notes},
          {"bytes", result.output_bytes},
          {"normalized", std::abs(total - 1) < 1e-9},
          {"diagnostics", to_json(result.diagnostics)},
          {"framework", result.framework.empty() ? OrderedJson() : OrderedJson(result.framework)},
          {"weighting", describe_weighting(result)},
          {"sets", to_json(result.sets)},
          {"scores", scores},
          {"base", result.base.empty() ? OrderedJson() : OrderedJson(result.base.native())},
          {"method", name_of(result.method)},
          {"mixes", mixes}};
}

AverageResult result_from_json(const Json& fields) try {
  const Json& counts = fields.at("tensors");
  AverageResult result{.output = fields.at("output").get<std::string>(),
                       .output_bytes = fields.at("bytes"),
                       .tensors = {counts.at("averaged"), counts.at("kept"), counts.at("dropped")},
                       .keys = fields.at("keys"),
                       .other_keys = fields.at("other_keys"),
                       .framework = text_at(fields, "framework").value_or("")};
  report_in(result, read_diagnostics(fields), {});
  for (const Json& input : fields.at("inputs")) {
    const size_t rank = fields.at("ranks").at(result.inputs.size());
    if (rank >= fields.at("inputs").size()) {
      fail(ErrorKind::corrupt, "it has a rank beyond its inputs");
    }
    if (input.at("path") == fields.at("donor")) result.donor = result.inputs.size();
    result.inputs.push_back({.path = input.at("path").get<std::string>(),
                             .step = integer_at(input, "step"),
                             .weight = input.at("weight"),
                             .rank = rank,
                             .distance = number_at(input, "distance")});
  }
  if (result.inputs.empty()) fail(ErrorKind::corrupt, "it lists no inputs");
  read_weighting(at_path(fields, "weighting"), result);
  // Earlier releases wrote none of the fields below.
  for (const Json& set : at_path(fields, "sets")) {
    result.sets.push_back(
        {set.at("key"), set.at("role"), set.at("reason"), set.at("tensors"), set.at("averaged")});
  }
  for (const Json& score : at_path(fields, "scores")) {
    result.scores.push_back({score.at("path").get<std::string>(), score.at("metric"),
                             score.at("value"), score.at("source")});
  }
  result.base = text_at(fields, "base").value_or("");
  result.method = method_named(text_at(fields, "method").value_or("")).value_or(Method::mean);
  for (const Json& mix : at_path(fields, "mixes")) {
    result.mixes.push_back({mix.at("names"), mix.at("weights"), mix.at("densities"),
                            mix.at("scale"), mix.at("normalize")});
  }
  return result;
} catch (const Json::exception&) {
  fail(ErrorKind::corrupt, "it is not the JSON result of an average");
}

}  // namespace ckavg
