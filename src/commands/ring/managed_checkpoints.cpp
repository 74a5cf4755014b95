#include "ckavg/managed_checkpoints.h"

#include <algorithm>

#include "base/fail.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg {

ManagedCheckpoints::ManagedCheckpoints(int64_t max_num_checkpoints, bool auto_clear)
    : capacity_(max_num_checkpoints), auto_clear_(auto_clear) {
  if (capacity_ < 1) fail(ErrorKind::usage, "the capacity must be 1 or more, not {}", capacity_);
}

void ManagedCheckpoints::append(const std::filesystem::path& path) {
  if (path.empty()) fail(ErrorKind::usage, "a checkpoint's path cannot be empty");
  const std::filesystem::path place = place_of(path);
  std::erase_if(kept_, [&](const Kept& kept) { return kept.place == place; });
  kept_.push_back({path, place});
  if (std::ssize(kept_) <= capacity_) return;
  const std::filesystem::path oldest = kept_.front().place;
  kept_.pop_front();
  refresh_stores();
  if (auto_clear_) std::ranges::for_each(paths_of_checkpoint(oldest), remove_whatever_is_at);
}

std::vector<std::filesystem::path> ManagedCheckpoints::get_last_n(int64_t n) const {
  if (n < 1 || n > capacity_) fail(ErrorKind::usage, "n must be 1 to {}, not {}", capacity_, n);
  std::vector<std::filesystem::path> paths;
  for (auto kept = kept_.end() - std::min(n, std::ssize(kept_)); kept != kept_.end(); ++kept) {
    paths.push_back(kept->given);
  }
  return paths;
}

}  // namespace ckavg
