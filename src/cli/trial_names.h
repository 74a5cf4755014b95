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

  /// "c3.pt back to c1.pt", or "0.25 of base and 0.75 of tuned".
  [[nodiscard]] std::string describe(const Trial& trial) const;

  /// "c3.pt alone", unless it is a mix that is of both.
  [[nodiscard]] std::string describe_baseline(const Trial& trial) const;

 private:
  std::filesystem::path folder_;  // That holds them all. Empty if there is only one run.
};

}  // namespace ckavg::cli
