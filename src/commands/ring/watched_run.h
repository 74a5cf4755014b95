#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "commands/ring/checkpoint_on_disk.h"
#include "select/run.h"

namespace ckavg {

/// Follows, from poll to poll, a run that a trainer is writing. What is learnt about a checkpoint
/// is cached for as long as its files stay the same.
class WatchedRun {
 public:
  /// `options` must outlive this object.
  WatchedRun(Location folder, const AverageOptions& options);
  WatchedRun(const WatchedRun&) = delete;
  WatchedRun& operator=(const WatchedRun&) = delete;

  /// Scans the folder. The returned run's members are the checkpoints that can be opened, and
  /// either are provably complete or have not changed since the previous poll.
  Run poll();

  /// Whether the last poll saw anything new.
  [[nodiscard]] bool is_changing() const { return is_changing_; }

  /// Returns how many complete checkpoints with weights there are, whether or not they form a run.
  [[nodiscard]] size_t complete_count() const;

  /// Returns the files that are named like checkpoints, but hold no floating-point weights.
  [[nodiscard]] std::vector<std::string> data_files() const;

  /// Whether a checkpoint before `member` is being written, and is worth waiting for.
  [[nodiscard]] bool awaits_earlier_checkpoint(const Member& member) const;

  /// For a run in a bucket: returns the files that the previous checkpoint has, and that did not
  /// appear in `member` within the time allowed.
  [[nodiscard]] const std::vector<std::string>& lacking_files(const Member& member) const {
    return files_.at(member.path).lacking;
  }

  CheckpointOnDisk& on_disk_of(const Member& member) { return *files_.at(member.path).on_disk; }

  /// Whether `member` is within --since and --until, and has not been passed to `mark_done`.
  [[nodiscard]] bool needs_average(const Member& member) const;
  void mark_done(const Member& member) { files_.at(member.path).is_done = true; }

  /// Excludes a damaged checkpoint from later polls, until its files change.
  void leave_out(const Member& member, const std::string& damage);

  /// Returns the error message of each unusable checkpoint that was written before `older_than`.
  [[nodiscard]] std::vector<std::string> problems(int64_t older_than) const;

  CheckpointCache& cache() { return cache_; }

 private:
  struct File {
    std::optional<CheckpointOnDisk> on_disk;
    bool is_complete = false;
    bool is_done = false;
    int unready_polls = 0;
    int64_t last_poll = 0;  // The number of the last poll that saw the file.
    std::string problem;
    bool is_given_up = false;  // If false, the problem may be temporary, so each poll retries.

    // These three are only for a run in a bucket.
    Member member;
    std::vector<std::string> lacking;
    int lacking_polls = 0;
  };

  Run scan();
  std::optional<Snapshot> list_remote_run();
  [[nodiscard]] bool is_settled() const;
  bool is_ready(const Member& member, const Profile& profile);
  void record_change(File& file, CheckpointOnDisk now);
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

  // For a run in a bucket: the last scan's result, and all of the run's files just before that
  // scan. The snapshot is empty if the scan failed.
  Run scanned_;
  std::optional<Snapshot> scanned_files_;
  bool is_too_large_to_list_ = false;
};

}  // namespace ckavg
