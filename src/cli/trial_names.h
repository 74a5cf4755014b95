#pragma once

#include <string>

#include "ckavg/search.h"

namespace ckavg::cli {

/// Short names for a search's checkpoints, with as much of their folders as tells the runs apart.
class TrialNames {
 public:
  /// `named` is the runs or the checkpoints, as the user gave them.
  explicit TrialNames(const std::vector<std::filesystem::path>& named);

  [[nodiscard]] std::string of(const std::filesystem::path& checkpoint) const;

  /// Describes a trial's inputs, as in "c3.pt back to c1.pt" or "0.25 of base and 0.75 of tuned".
  [[nodiscard]] std::string describe(const Trial& trial) const;

  /// Describes the baseline, as in "c3.pt alone". A mix whose weight is not 1 is described as by
  /// `describe`.
  [[nodiscard]] std::string describe_baseline(const Trial& trial) const;

 private:
  std::filesystem::path folder_;  // The inputs' common folder. Empty if there is only one run.
};

}  // namespace ckavg::cli
