#include "commands/average/result.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"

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

OrderedJson to_json(const AverageResult& result) {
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
          {"framework", result.framework.empty() ? OrderedJson() : OrderedJson(result.framework)}};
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
  return result;
} catch (const Json::exception&) {
  fail(ErrorKind::corrupt, "it is not the JSON result of an average");
}

}  // namespace ckavg
