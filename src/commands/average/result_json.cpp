#include "commands/average/result_json.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace ckavg {

OrderedJson to_json(const AverageResult& result) {
  OrderedJson inputs = OrderedJson::array();
  std::vector<size_t> ranks;
  for (const AveragedInput& input : result.inputs) {
    ranks.push_back(input.rank);
    inputs.push_back(
        {{"path", input.path.native()}, {"step", or_null(input.step)}, {"weight", input.weight}});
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
          {"bytes", result.output_bytes}};
}

AverageResult result_from_json(const Json& fields) try {
  const Json& counts = fields.at("tensors");
  AverageResult result{.output = fields.at("output").get<std::string>(),
                       .output_bytes = fields.at("bytes"),
                       .tensors = {counts.at("averaged"), counts.at("kept"), counts.at("dropped")},
                       .keys = fields.at("keys"),
                       .other_keys = fields.at("other_keys"),
                       .notes = fields.at("notes"),
                       .warnings = fields.at("warnings")};
  for (const Json& input : fields.at("inputs")) {
    const size_t rank = fields.at("ranks").at(result.inputs.size());
    if (rank >= fields.at("inputs").size()) {
      fail(ErrorKind::corrupt, "it has a rank beyond its inputs");
    }
    if (input.at("path") == fields.at("donor")) result.donor = result.inputs.size();
    result.inputs.push_back(
        {input.at("path").get<std::string>(), integer_at(input, "step"), input.at("weight"), rank});
  }
  if (result.inputs.empty()) fail(ErrorKind::corrupt, "it lists no inputs");
  return result;
} catch (const Json::exception&) {
  fail(ErrorKind::corrupt, "it is not the JSON result of an average");
}

}  // namespace ckavg
