// The record that says which inputs an output came from. It has no clock time and no absolute path,
// so that a rerun gives the same bytes.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

/// The record's name in an output folder.
constexpr const char* kProvenanceFile = "ckavg.json";

/// {"version": 1, "ckavg": "1.2.3", "inputs": [{"name", "step", "weight"}]}
std::string make_provenance(std::span<const AveragedInput> inputs);

/// A folder's record also lists its files, to tell them from any that a user adds.
std::string with_file_list(std::string_view provenance, const std::vector<std::string>& files);

/// A folder's record, or nothing if it has none that ckavg wrote.
std::string read_folder_provenance(const std::filesystem::path& folder);

std::vector<std::string> listed_files(std::string_view provenance);

}  // namespace ckavg
