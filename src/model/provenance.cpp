#include "model/provenance.h"

#include <nlohmann/json.hpp>

#include "ckavg/version.h"
#include "codec/json.h"
#include "store/files.h"

namespace ckavg {

std::string make_provenance(std::span<const AveragedInput> inputs) {
  OrderedJson record = {{"version", 1}, {"ckavg", version()}, {"inputs", OrderedJson::array()}};
  for (const AveragedInput& input : inputs) {
    record["inputs"].push_back(
        {{"name", base_name(input.path)}, {"step", or_null(input.step)}, {"weight", input.weight}});
  }
  return to_text(record);
}

std::string with_file_list(std::string_view provenance, const std::vector<std::string>& files) {
  OrderedJson record = OrderedJson::parse(provenance);
  record["files"] = files;
  return to_text(record, 2) + '\n';
}

std::string read_folder_provenance(const std::filesystem::path& folder) {
  if (!is_file(folder / kProvenanceFile)) return {};
  try {
    const Json record = read_json_object(folder / kProvenanceFile);
    // A user may have saved the output of --json under this name, which is no leave to replace.
    return text_at(record, "ckavg") && at_path(record, "files").is_array() ? record.dump() : "";
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io) throw;
    return {};
  }
}

std::vector<std::string> listed_files(std::string_view provenance) {
  const Json record = parse_json(provenance);
  std::vector<std::string> files;
  for (const Json& name : at_path(record, "files")) {
    if (name.is_string()) files.push_back(name.get<std::string>());
  }
  return files;
}

}  // namespace ckavg
