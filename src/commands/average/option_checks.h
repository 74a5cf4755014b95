#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "ckavg/options.h"

namespace ckavg {

/// Throws if the options contradict themselves, before any file is touched.
void check_options(const AverageOptions& options);

/// The same for `what` makes many averages, such as "a ring". Options about one's inputs are
/// refused.
void check_repeatable(const AverageOptions& options, std::string_view what);

void check_named(const std::filesystem::path& output);

/// The options that change an output's bytes, as text that is equal when they are.
std::string describe_options(const AverageOptions& options, const std::filesystem::path& output);

}  // namespace ckavg
