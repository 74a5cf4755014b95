// The options that several commands share.
#pragma once

#include "ckavg/options.h"
#include "cli/arguments.h"
#include "cli/console.h"

namespace ckavg::cli {

constexpr Option kStrictOption = {"strict", "",
                                  "Stop at any warning, and publish or delete nothing"};
constexpr Option kAllowOption = {.name = "allow",
                                 .value = "CODE",
                                 .help = "Make that warning a note. Repeatable",
                                 .repeats = true};
constexpr Option kBufferOption = {
    "buffer", "SIZE", "Memory for what is read ahead or waits to be sent (default: 256MiB)"};

/// The value of `option`, which is numbers with commas between them.
std::vector<double> read_numbers(std::string_view option, const std::string& list);

constexpr Option kCacheOption = {
    "cache", "SIZE", "Disk space for keeping downloads, or 0 (default: half of what is free)"};
std::optional<uint64_t> read_cache_size(const Arguments& arguments);

constexpr Option kSeedOption = {"seed", "N", "Decides which elements DARE drops (default: 0)"};
constexpr Option kPartOption = {"part", "I/N",
                                "Write share I, from 0, of a folder, for commit to publish"};
constexpr Option kDryRunOption = {"dry-run", "", "Check and report everything, and write nothing"};

OptionGroup selection_group();
OptionGroup content_group();

/// These take the options that only the one command has.
OptionGroup merge_group(std::vector<Option> own = {});
OptionGroup output_group(std::vector<Option> own);
OptionGroup ring_group(std::vector<Option> own);
OptionGroup run_group(std::vector<Option> own);

/// --json and --help alone, for the commands that write nothing.
OptionGroup report_group(std::vector<Option> own);

Selection read_selection(const Arguments& arguments);
RunOptions read_run_options(const Arguments& arguments, Console& console);
AverageOptions read_average_options(const Arguments& arguments, Console& console);

}  // namespace ckavg::cli
