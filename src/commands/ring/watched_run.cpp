#include "commands/ring/watched_run.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "store/files.h"

namespace ckavg {
namespace {

constexpr int kMostPollsToWait = 5;

// Returns whether `path` is a remote folder. A sync tool uploads a folder's files in any order, so
// the file that the trainer wrote last does not prove that the folder is complete.
bool is_uploaded_folder(const Location& path) {
  return store_of(path).is_remote() && is_folder(path);
}

// Removes the digits from a name, so that "global_step20/optim_states.pt" matches the corresponding
// file in other checkpoints.
std::string without_digits(std::string name) {
  std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
  return name;
}

// Returns whether a checkpoint that opens without error must have been written completely. For a
// folder, that holds if ckavg knows which file its trainer writes last. For a single file, it holds
// if the format has checksums, as a zip does: they are stored at the file's end, after the data.
bool is_provably_complete(const Location& path, const Profile& profile) {
  if (is_uploaded_folder(path)) return false;
  try {
    const CheckpointPtr checkpoint = open_checkpoint(path, Scope::weights);
    if (!is_file(path)) {
      const Facts facts = read_facts(path, checkpoint->metadata);
      return profile.missing_part != nullptr && facts.profile == &profile && facts.step;
    }
    return std::ranges::all_of(checkpoint->entries, [](const Entry& entry) {
      const Tensor* tensor = entry.tensor();
      return tensor != nullptr && tensor->has_pieces() &&
             tensor->first_piece().record->crc != Crc::none;
    });
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return false;
  }
}

}  // namespace

WatchedRun::WatchedRun(Location folder, const AverageOptions& options)
    : folder_(std::move(folder)), options_(options) {
  cache_.is_ready = [this](const Member& member, const Profile& profile) {
    return is_ready(member, profile);
  };
}

// Scanning a remote run takes a request for each checkpoint. One recursive listing is enough to
// show that nothing has changed, and that the last scan's result still holds.
Run WatchedRun::poll() {
  refresh_stores();
  const std::optional<Snapshot> before = std::exchange(scanned_files_, std::nullopt);
  std::optional<Snapshot> now = list_remote_run();
  if (!now) return scan();
  if (now != before || !is_settled()) scanned_ = scan();
  scanned_files_ = std::move(now);
  return scanned_;
}

// Returns every file of a remote run, or nullopt for a local run. Also returns nullopt for a
// repository, whose checkpoints may be in other branches.
std::optional<Snapshot> WatchedRun::list_remote_run() {
  if (!store_of(folder_).is_remote() || is_too_large_to_list_ || !revisions_of(folder_).empty()) {
    return std::nullopt;
  }
  try {
    return snapshot_of(folder_);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unsupported) throw;
    is_too_large_to_list_ = true;
    return std::nullopt;
  }
}

// Returns false if a further scan could find something new although no file has changed, as when a
// checkpoint must stay the same for one poll before it is taken. A checkpoint that is yet to be
// averaged also calls for a scan, since its score may be in a log outside the run.
bool WatchedRun::is_settled() const {
  const auto is_decided = [](const auto& item) {
    return item.second.is_complete || item.second.is_given_up;
  };
  const auto is_dealt_with = [&](const Member& member) {
    const auto file = files_.find(member.path);
    return file != files_.end() && file->second.is_complete && !needs_average(member);
  };
  return !is_changing_ && std::ranges::all_of(files_, is_decided) &&
         std::ranges::all_of(scanned_.members, is_dealt_with);
}

bool WatchedRun::needs_average(const Member& member) const {
  const Selection& selection = options_.selection;
  const bool is_outside =
      member.step < selection.since || (selection.until && member.step > selection.until);
  return !is_outside && !files_.at(member.path).is_done;
}

Run WatchedRun::scan() {
  is_changing_ = false;
  being_written_.clear();
  unready_.clear();
  ++polls_;
  if (!is_folder(folder_)) return {};
  // Each checkpoint gets an average, so all are needed, and not only the newest few.
  Selection whole = options_.selection;
  whole.last.reset();
  const std::vector<std::string> names = list_folder(folder_);
  try {
    Run run = scan_run({folder_}, whole, cache_);
    std::erase_if(files_, [&](const auto& item) {
      if (item.second.last_poll != polls_) cache_.forget(item.first);
      return item.second.last_poll != polls_;
    });
    return run;
  } catch (const Error& error) {
    // A file that the trainer deletes or rewrites during the scan is examined again at the next
    // poll.
    const auto has_changed = [](const auto& item) {
      return !item.second.on_disk->is_still_current();
    };
    if (error.kind() != ErrorKind::io || is_no_fault_of_the_file(error)) throw;
    refresh_stores();
    if (is_folder(folder_) && list_folder(folder_) == names &&
        std::ranges::none_of(files_, has_changed)) {
      throw;
    }
    std::erase_if(files_, has_changed);
    is_changing_ = true;
    return {};
  }
}

bool WatchedRun::is_ready(const Member& member, const Profile& profile) {
  auto known = files_.find(member.path);
  if (known == files_.end() || !known->second.is_complete ||
      !known->second.on_disk->is_still_current()) {
    CheckpointOnDisk now(member.path, options_.run);
    known = files_.try_emplace(member.path).first;
    File& file = known->second;
    if (!file.on_disk || file.on_disk->files().versions() != now.files().versions()) {
      const bool is_new = !file.on_disk;
      record_change(file, std::move(now));
      // Take a new checkpoint at once if possible. If the trainer keeps only as many checkpoints as
      // go into one average, it could delete the oldest of them before the next poll.
      // An overwritten checkpoint has to wait, since the
      // evidence that it is complete may be left from the old version.
      if (is_new && is_provably_complete(member.path, profile)) try_to_open(member, profile, file);
    } else if (!now.files().empty() && !file.is_given_up) {
      try_to_open(member, profile, file);
    }
    // Later checkpoints wait for this one, since their averages would lack it, but only for a few
    // polls.
    if (!file.is_complete && !file.is_given_up && ++file.unready_polls <= kMostPollsToWait) {
      being_written_.push_back(member);
      is_changing_ = is_changing_ || !file.problem.empty();
    }
  }
  known->second.last_poll = polls_;
  if (store_of(member.path).is_remote()) known->second.member = member;
  if (!known->second.is_complete) unready_.push_back(member.path);
  return known->second.is_complete;
}

// A checkpoint stays ready as long as the files with its weights are unchanged. Other files may
// change, as when an evaluation script writes its scores into the checkpoint's folder.
void WatchedRun::record_change(File& file, CheckpointOnDisk now) {
  bool has_same_weights = false;
  try {
    has_same_weights = file.is_complete && now.weight_versions() == file.on_disk->weight_versions();
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    has_same_weights = false;
  }
  cache_.forget(now.path());
  file = {.on_disk = std::move(now),
          .is_complete = has_same_weights,
          .is_done = has_same_weights && file.is_done,
          .unready_polls = file.is_complete ? 0 : file.unready_polls};
  is_changing_ = true;
}

void WatchedRun::try_to_open(const Member& member, const Profile& profile, File& file) {
  const Location& path = member.path;
  try {
    read_facts(path, open_checkpoint(path)->metadata);
    if (profile.missing_part != nullptr && !profile.missing_part(path).empty()) return;
    file.on_disk->weight_versions();
    file.problem.clear();
    if (is_uploaded_folder(path) && is_being_uploaded(member, file)) return;
    // A trainer may keep its data in numbered files of the same format.
    file.is_complete = cache_.holds_weights(member);
    file.is_given_up = !file.is_complete;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    file.problem = error.what();
    file.is_given_up = error.kind() != ErrorKind::io;
  }
}

// Returns whether a remote folder is still being uploaded. Not every server reports uploads in
// progress. The only sign is then a missing file that the previous checkpoint has. Such a file is
// awaited for only a few polls, since the trainer may not have written it.
bool WatchedRun::is_being_uploaded(const Member& member, File& file) {
  const Location& path = member.path;
  if (const auto names = store_of(path).uploads_in_progress(path); !names.empty()) {
    file.problem = fmt::format("the upload of {} into {} has not ended", quote_some(names),
                               quote(path.native()));
    return true;
  }
  file.lacking = files_lacking_from(member, file);
  if (file.lacking.empty() || ++file.lacking_polls >= kMostPollsToWait) return false;
  is_changing_ = true;
  return true;
}

std::vector<std::string> WatchedRun::files_lacking_from(const Member& member,
                                                        const File& file) const {
  const File* before = nullptr;
  for (const auto& [path, other] : files_) {
    const bool is_earlier =
        other.member.is_numbered() && compare_progress(other.member, member) < 0;
    if (other.is_given_up || !is_earlier) continue;
    if (before == nullptr || compare_progress(other.member, before->member) > 0) before = &other;
  }
  std::vector<std::string> lacking;
  if (before == nullptr || !before->on_disk) return lacking;
  std::set<std::string> kinds;
  for (const auto& [name, version] : file.on_disk.value().files().snapshot()) {
    kinds.insert(without_digits(name));
  }
  // Only files of tensors count. Others, such as an evaluation's results, may have been added to
  // the earlier checkpoint afterwards.
  for (const auto& [name, version] : before->on_disk->files().snapshot()) {
    const std::string suffix = Location(name).extension();
    const bool holds_tensors = is_checkpoint_suffix(suffix) || suffix == ".bin";
    if (holds_tensors && !kinds.contains(without_digits(name))) lacking.push_back(name);
  }
  return lacking;
}

size_t WatchedRun::complete_count() const {
  return static_cast<size_t>(
      std::ranges::count_if(files_, [](const auto& item) { return item.second.is_complete; }));
}

std::vector<std::string> WatchedRun::data_files() const {
  std::vector<std::string> names;
  for (const auto& [path, file] : files_) {
    if (file.is_given_up && file.problem.empty()) names.push_back(base_name(path));
  }
  return names;
}

bool WatchedRun::awaits_earlier_checkpoint(const Member& member) const {
  return std::ranges::any_of(being_written_, [&](const Member& other) {
    return other.is_numbered() && compare_progress(other, member) < 0;
  });
}

void WatchedRun::leave_out(const Member& member, const std::string& damage) {
  File& file = files_.at(member.path);
  file.is_complete = false;
  file.is_given_up = true;
  file.problem = damage;
}

std::vector<std::string> WatchedRun::problems(int64_t older_than) const {
  std::vector<std::string> found;
  for (const Location& path : unready_) {
    const auto known = files_.find(path);
    if (known == files_.end()) continue;
    const File& file = known->second;
    if (file.problem.empty() || file.on_disk->files().modified() >= older_than) continue;
    if (file.on_disk->is_still_current()) found.push_back(file.problem);
  }
  return found;
}

}  // namespace ckavg
