// The flags of fairseq's, OpenNMT-tf's and THUMT's averaging scripts.
#pragma once

#include <vector>

#include "cli/arguments.h"
#include "compat/compat_mode.h"

namespace ckavg::cli {

OptionGroup fairseq_group();
OptionGroup opennmt_group();
OptionGroup thumt_group();

/// Translates those flags into ordinary inputs and options. Returns the settings that ordinary
/// options cannot express.
CompatMode apply_other_tools_flags(const Arguments& arguments,
                                   std::vector<std::filesystem::path>& inputs,
                                   AverageOptions& options);

}  // namespace ckavg::cli
