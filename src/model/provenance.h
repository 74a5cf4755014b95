// The provenance record: JSON that says which inputs an output came from. The record has no clock
// time and no absolute path, so that a rerun produces the same bytes.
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

/// Returns {"version": 1, "ckavg": "1.2.3", "inputs": [{"name", "step", "weight"}]}.
///
/// Each name is the input's base name or, with `are_of_several_runs`, its path within the inputs'
/// common folder.
std::string make_provenance(std::span<const AveragedInput> inputs,
                            bool are_of_several_runs = false);

/// Adds the list of a folder's files to the record, to tell them from any that a user adds later.
std::string with_file_list(std::string_view provenance, const std::vector<std::string>& files);

/// Maps each file's name to its size and checksum, as `describe_contents` formats them.
using Contents = std::map<std::string, std::string>;

/// Formats a size and a checksum as "1024-89abcdef". The text's length depends on the size alone.
std::string describe_contents(uint64_t size, uint32_t crc32c);

/// Adds each listed file's size and checksum to a folder's record, which makes the record version
/// 2.
std::string with_contents(std::string_view provenance, const Contents& contents);

/// Returns a folder's record, or "" if the folder has no record that ckavg wrote.
std::string read_folder_provenance(const std::filesystem::path& folder);

std::vector<std::string> listed_files(std::string_view provenance);

/// Returns the size and checksum of every listed file, keyed by `as_listed(name)`. In a record of
/// version 1, each value is empty.
Contents listed_contents(std::string_view provenance);

/// Returns `name` as the record lists it. JSON cannot hold bytes that are not UTF-8, so those are
/// replaced.
std::string as_listed(const std::string& name);

}  // namespace ckavg
