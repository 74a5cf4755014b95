#pragma once

#include <string>
#include <vector>

#include "ckavg/search.h"
#include "commands/average/job.h"
#include "commands/search/strategies.h"

namespace ckavg {

/// The checkpoints that a search chooses among, newest or best first, as they were when the search
/// began. Thread-safe.
class Pool {
 public:
  /// `recipe` must outlive the pool.
  Pool(const std::vector<std::filesystem::path>& run, const SearchOptions& options,
       const Recipe& recipe);

  [[nodiscard]] const Choice& all() const { return all_; }
  [[nodiscard]] size_t size() const { return all_.inputs.size(); }

  [[nodiscard]] Choice choice_of(const Subset& subset) const;

  /// Returns the key under which a candidate's score is cached, to be appended to the recipe's
  /// digest. The key changes if any of the candidate's checkpoints or weights changes.
  [[nodiscard]] std::string key_of(const Candidate& candidate) const;

  /// Returns whether the trainer has deleted, or is deleting, the checkpoint at index `member`.
  /// Throws if the checkpoint has changed but can still be opened.
  [[nodiscard]] bool is_gone(size_t member) const;

 private:
  Choice all_;
  const Recipe& recipe_;
  std::vector<std::string> versions_;
};

}  // namespace ckavg
