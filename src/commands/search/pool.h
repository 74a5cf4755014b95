#pragma once

#include <string>
#include <vector>

#include "ckavg/search.h"
#include "commands/average/job.h"
#include "commands/search/strategies.h"

namespace ckavg {

/// The checkpoints that a search chooses among, newest or best first, as they were when it began.
/// Any thread may use it.
class Pool {
 public:
  Pool(const std::vector<std::filesystem::path>& run, const SearchOptions& options,
       const Recipe& recipe);

  [[nodiscard]] const Choice& all() const { return all_; }
  [[nodiscard]] size_t size() const { return all_.inputs.size(); }

  [[nodiscard]] Choice choice_of(const Subset& subset) const;

  /// What a candidate's score is stored under. It changes if one of its checkpoints does.
  [[nodiscard]] std::string key_of(const Candidate& candidate) const;

  /// Whether the trainer has deleted it, or is doing so. It is an error if it has only changed.
  [[nodiscard]] bool is_gone(size_t member) const;

 private:
  Choice all_;
  bool goes_by_step_;
  bool joins_adapters_;
  std::vector<std::string> versions_;
};

}  // namespace ckavg
