#pragma once

#include <string>
#include <vector>

#include "ckavg/search.h"
#include "commands/average/job.h"
#include "commands/search/strategies.h"

namespace ckavg {

/// The checkpoints that a search chooses among, newest or best first, as they were when it began.
/// Any thread may use a Pool.
class Pool {
 public:
  /// `recipe` must outlive the pool.
  Pool(const std::vector<std::filesystem::path>& run, const SearchOptions& options,
       const Recipe& recipe);

  [[nodiscard]] const Choice& all() const { return all_; }
  [[nodiscard]] size_t size() const { return all_.inputs.size(); }

  [[nodiscard]] Choice choice_of(const Subset& subset) const;

  /// The key under which a candidate's score is stored, after the recipe's digest. The key changes
  /// if one of the candidate's checkpoints or weights does.
  [[nodiscard]] std::string key_of(const Candidate& candidate) const;

  /// Whether the trainer has deleted a checkpoint, or is doing so. Throws if it has only changed.
  [[nodiscard]] bool is_gone(size_t member) const;

 private:
  Choice all_;
  const Recipe& recipe_;
  std::vector<std::string> versions_;
};

}  // namespace ckavg
