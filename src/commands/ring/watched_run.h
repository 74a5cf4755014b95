#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "commands/ring/checkpoint_on_disk.h"
#include "select/run.h"

namespace ckavg {

/// A run that a trainer is writing, as it is seen at one poll after another. What is found out
/// about a checkpoint is kept for as long as its files stay the same.
class WatchedRun {
 public:
  /// `options` must outlive it.
  WatchedRun(Location folder, const AverageOptions& options);
  WatchedRun(const WatchedRun&) = delete;
  WatchedRun& operator=(const WatchedRun&) = delete;

  /// Its members are the checkpoints that open, and are plainly whole or have stood still for a
  /// poll.
  Run poll();

  /// Whether the last poll saw anything new.
  [[nodiscard]] bool is_changing() const { return is_changing_; }

  /// How many files hold weights, whether or not they make a run.
  [[nodiscard]] size_t complete_count() const;

  /// The files that are named like checkpoints, but hold no floating-point weights.
  [[nodiscard]] std::vector<std::string> data_files() const;

  /// Whether a checkpoint before `member` is being written, and is worth waiting for.
  [[nodiscard]] bool awaits_one_before(const Member& member) const;

  /// The files that the checkpoint before has, and that were waited for in vain in a bucket.
  [[nodiscard]] const std::vector<std::string>& lacking_files(const Member& member) const {
    return files_.at(member.path).lacking;
  }

  CheckpointOnDisk& sighting_of(const Member& member) { return *files_.at(member.path).on_disk; }
  bool& is_done(const Member& member) { return files_.at(member.path).is_done; }
  void leave_out(const Member& member, const std::string& damage);

  /// What is wrong with the checkpoints that do not open, and were written before this time.
  [[nodiscard]] std::vector<std::string> problems(int64_t older_than) const;

  CheckpointCache& cache() { return cache_; }

 private:
  struct File {
    std::optional<CheckpointOnDisk> on_disk;
    bool is_complete = false;
    bool is_done = false;
    int unready_polls = 0;
    int64_t last_poll = 0;  // The last that saw it.
    std::string problem;
    bool is_given_up = false;  // Or else the problem may pass, and it is tried again.

    // These three are only for a run in a bucket.
    Member member;
    std::vector<std::string> lacking;
    int lacking_polls = 0;
  };

  bool is_ready(const Member& member, const Profile& profile);
  void take_in_change(File& file, CheckpointOnDisk now);
  void try_to_open(const Member& member, const Profile& profile, File& file);
  bool is_being_uploaded(const Member& member, File& file);
  [[nodiscard]] std::vector<std::string> files_lacking_from(const Member& member,
                                                            const File& file) const;

  Location folder_;
  const AverageOptions& options_;
  CheckpointCache cache_;
  std::map<Location, File> files_;
  std::vector<Member> being_written_;
  std::vector<Location> unready_;
  int64_t polls_ = 0;
  bool is_changing_ = false;
};

}  // namespace ckavg
