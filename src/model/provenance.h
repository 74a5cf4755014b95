// The record that says which inputs an output came from. It has no clock time and no absolute path,
// so that a rerun gives the same bytes.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

/// The record's name in an output folder.
constexpr const char* kProvenanceFile = "ckavg.json";

/// {"version": 1, "ckavg": "1.2.3", "inputs": [{"name", "step", "weight"}]}
///
/// With `are_of_several_runs`, each name has as much of its folder as tells it from the others.
std::string make_provenance(std::span<const AveragedInput> inputs,
                            bool are_of_several_runs = false);

/// A folder's record also lists its files, to tell them from any that a user adds.
std::string with_file_list(std::string_view provenance, const std::vector<std::string>& files);

/// What each file holds, by name, as `describe_contents` gives it.
using Contents = std::map<std::string, std::string>;

/// "1024-89abcdef". Its length depends on the size alone.
std::string describe_contents(uint64_t size, uint32_t crc32c);

/// Makes version 2 of a folder's record from version 1, by adding what each listed file holds.
std::string with_contents(std::string_view provenance, const Contents& contents);

/// A folder's record, or nothing if it has none that ckavg wrote.
std::string read_folder_provenance(const std::filesystem::path& folder);

std::vector<std::string> listed_files(std::string_view provenance);

/// Of every listed file, under `as_listed` of its name. In version 1 each description is empty.
Contents listed_contents(std::string_view provenance);

/// A name as JSON can hold it, which is with no bytes that are not UTF-8.
std::string as_listed(const std::string& name);

}  // namespace ckavg
