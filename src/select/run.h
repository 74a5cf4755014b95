// Finds the checkpoints of a run and puts them in order.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/error.h"
#include "frameworks/facts.h"
#include "frameworks/naming.h"

namespace ckavg {

struct Member {
  std::filesystem::path path;
  Name name;
  Facts facts;       ///< With the metrics in its name, and those of its copies.
  int64_t step = 0;  ///< The run's step or, where it does not count steps, its epoch.

  /// Why it cannot be read. It still takes its place, so that choosing it fails aloud.
  std::optional<Error> problem;
};

struct Run {
  std::string label;            ///< For messages: the quoted folder, or "the inputs".
  std::vector<Member> members;  ///< Oldest first, and each step once.
  Diagnostics diagnostics;
};

/// Gives nothing for a checkpoint that is to be left out.
using FactsReader = std::function<std::optional<Facts>(const std::filesystem::path&)>;

/// `inputs` is one folder, or the checkpoints themselves. `pattern`, if not empty, picks the names
/// that count, and its group is the step. `read` lets a caller that scans often keep the facts.
Run scan_run(const std::vector<std::filesystem::path>& inputs, const std::string& pattern,
             const FactsReader& read = {});

}  // namespace ckavg
