#include "cli/trial_names.h"

#include <fmt/format.h>

#include <algorithm>

#include "store/files.h"

namespace ckavg::cli {

TrialNames::TrialNames(const std::vector<std::filesystem::path>& named) {
  std::vector<Location> inputs;
  std::ranges::transform(named, std::back_inserter(inputs), as_input);
  if (inputs.size() > 1) folder_ = common_folder(inputs);
}

std::string TrialNames::of(const std::filesystem::path& checkpoint) const {
  return folder_.empty() ? base_name(checkpoint) : name_within(checkpoint, folder_);
}

std::string TrialNames::describe(const Trial& trial) const {
  const std::string first = of(trial.inputs.front());
  const std::string last = of(trial.inputs.back());
  if (trial.mix)
    return fmt::format("{:.6g} of {} and {:.6g} of {}", 1 - *trial.mix, last, *trial.mix, first);
  return trial.inputs.size() == 1 ? first : fmt::format("{} back to {}", first, last);
}

std::string TrialNames::describe_baseline(const Trial& trial) const {
  return trial.mix.value_or(1) == 1 ? of(trial.inputs.front()) + " alone" : describe(trial);
}

}  // namespace ckavg::cli
