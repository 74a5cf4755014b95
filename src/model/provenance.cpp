#include "model/provenance.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "ckavg/version.h"
#include "codec/json.h"
#include "store/files.h"

namespace ckavg {

std::string make_provenance(std::span<const AveragedInput> inputs, bool are_of_several_runs) {
  std::vector<Location> paths;
  for (const AveragedInput& input : inputs) paths.push_back(input.path);
  const Location folder = are_of_several_runs ? common_folder(paths) : Location();
  const auto name_of = [&](const Location& path) {
    return folder.has_relative_path() ? name_within(path, folder) : base_name(path);
  };
  OrderedJson record = {{"version", 1}, {"ckavg", version()}, {"inputs", OrderedJson::array()}};
  for (const AveragedInput& input : inputs) {
    record["inputs"].push_back(
        {{"name", name_of(input.path)}, {"step", or_null(input.step)}, {"weight", input.weight}});
  }
  return to_text(record);
}

std::string with_file_list(std::string_view provenance, const std::vector<std::string>& files) {
  OrderedJson record = OrderedJson::parse(provenance);
  record["files"] = files;
  return to_text(record, 2) + '\n';
}

std::string describe_contents(uint64_t size, uint32_t crc32c) {
  return fmt::format("{}-{:08x}", size, crc32c);
}

std::string with_contents(std::string_view provenance, const Contents& contents) {
  Contents by_listed_name;
  for (const auto& [name, description] : contents) by_listed_name[as_listed(name)] = description;
  OrderedJson record = OrderedJson::parse(provenance);
  record["version"] = 2;
  OrderedJson& list = record["contents"] = OrderedJson::array();
  for (const std::string& name : listed_files(provenance)) list.push_back(by_listed_name[name]);
  return to_text(record, 2) + '\n';
}

std::string read_folder_provenance(const std::filesystem::path& folder) {
  if (!is_file(folder / kProvenanceFile)) return {};
  try {
    const Json record = read_json_object(folder / kProvenanceFile);
    // A user may have saved the output of --json under this name. That must not make the folder
    // count as ckavg's own, which could be replaced.
    return text_at(record, "ckavg") && at_path(record, "files").is_array() ? record.dump() : "";
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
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

Contents listed_contents(std::string_view provenance) {
  const Json record = parse_json(provenance);
  Contents contents;
  const Json& list = at_path(record, "contents");
  size_t place = 0;
  for (const std::string& name : listed_files(provenance)) {
    const bool is_described = list.is_array() && place < list.size() && list[place].is_string();
    contents[name] = is_described ? list[place].get<std::string>() : "";
    ++place;
  }
  return contents;
}

std::string as_listed(const std::string& name) { return Json::parse(to_text(name)); }

}  // namespace ckavg
