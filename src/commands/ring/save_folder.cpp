#include "commands/ring/save_folder.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/job.h"
#include "commands/average/option_checks.h"
#include "commands/average/result.h"
#include "formats/open.h"
#include "publish/on_disk.h"
#include "store/files.h"
#include "store/local/lock.h"
#include "store/local/staging.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Status = Tracked::Status;

bool is_live(const Tracked& item) {
  return item.status == Status::current || item.status == Status::unannounced;
}

// Abandoned entries go first, so that they are the first to expire.
void sort_by_age(std::vector<Tracked>& list) {
  std::ranges::stable_sort(
      list, {}, [](const Tracked& item) { return std::pair(is_live(item), item.position); });
}

void forget(std::vector<Tracked>& list, const fs::path& path) {
  std::erase_if(list, [&](const Tracked& item) { return item.path == path; });
}

bool is_our_output(const fs::path& path) {
  try {
    return !read_metadata(path).provenance.empty();
  } catch (const Error&) {
    return false;
  }
}

bool may_delete(const Tracked& item) { return item.is_intact() || is_remnant(item.path); }

void warn_if_changed(const Tracked& item, Diagnostics& found) {
  if (!stamp_of(item.path)) return;
  found.add(Code::not_deleted, "{} has changed since the ring recorded it, so it is not deleted",
            quote(item.path.native()));
}

}  // namespace

void check_options(const RingOptions& options) {
  if (options.save_dir.empty()) fail(ErrorKind::usage, "--save-dir is missing");
  if (options.window < 1) {
    fail(ErrorKind::usage, "--window must be 1 or more, not {}", options.window);
  }
  if (options.max_checkpoints_kept == 0) {
    fail(ErrorKind::usage, "--max-checkpoints-kept cannot be 0. Below 0 keeps every average");
  }
  check_repeatable(options.average, "a ring");
}

SaveFolder::SaveFolder(const RingOptions& options, const std::string& command,
                       const std::function<void()>& waiting)
    : options_(options) {
  create_folders(options.save_dir, options.average.run.fsync);
  folder_ = resolved(options.save_dir);
  lock_ = lock_file(options.save_dir / ".ckavg-ring.lock", waiting);
  load(command);
  settled_ = state_;
}

void SaveFolder::load(const std::string& command) {
  const fs::path file = options_.save_dir / RingState::kFileName;
  state_.command = command;
  state_.folder = folder_;
  if (!fs::exists(file)) return;
  state_ = in_file(file.native(), [&] { return RingState::parse(read_small_file(file)); });
  state_.move_to(folder_);
  if (state_.command != command) {
    fail(ErrorKind::usage, "{} is used by the command {}. Give {} a --save-dir of its own",
         quote(options_.save_dir.native()), quote(state_.command), command);
  }
  // A step that was killed may have published its average without recording the fact.
  for (Tracked& average : state_.averages) {
    if (average.fingerprint.empty() && is_our_output(average.path)) {
      average.fingerprint = fingerprint_of(average.path);
    }
  }
  std::erase_if(state_.averages, [](const Tracked& item) {
    return item.fingerprint.empty() || !stamp_of(item.path);
  });
}

void SaveFolder::append(const std::vector<fs::path>& checkpoints, Position position) {
  const fs::path newest = place_of(checkpoints.back());
  const int64_t written = stamp_of(newest).value_or(Stamp()).modified;
  // A later position is usually the mark of a resumed run, but callers may also get here out of
  // turn. Then the later checkpoint is the younger file, and this position is a new one.
  const bool resumed = std::ranges::any_of(state_.checkpoints, [&](const Tracked& item) {
    if (!is_live(item) || item.position < position) return false;
    return item.position == position || stamp_of(item.path).value_or(Stamp()).modified < written ||
           item.path == newest;
  });
  for (auto* list : {&state_.checkpoints, &state_.averages}) {
    for (Tracked& item : *list) {
      if (resumed && is_live(item) && item.position >= position) item.status = Status::abandoned;
    }
  }
  for (const fs::path& checkpoint : checkpoints) {
    const fs::path place = place_of(checkpoint);
    forget(state_.checkpoints, place);
    state_.checkpoints.push_back({place, position, fingerprint_of(place)});
  }
  sort_by_age(state_.checkpoints);
}

void SaveFolder::abandon(const fs::path& checkpoint) {
  const fs::path place = place_of(checkpoint);
  for (Tracked& item : state_.checkpoints) {
    if (item.path == place) item.status = Status::abandoned;
  }
  sort_by_age(state_.checkpoints);
}

AverageResult SaveFolder::save_average(const Choice& choice, Position position,
                                       const std::string& stem, Status status) {
  Job job(choice, options_.average, {});
  const std::string name = stem + std::string(job.writer().suffix);
  forget(state_.averages, folder_ / name);
  state_.averages.push_back({folder_ / name, position, "", status});
  job.report(foresee_deletion(position, choice));
  store();

  AverageResult result = job.publish(options_.save_dir / name);
  state_.averages.back().fingerprint = fingerprint_of(result.output);
  sort_by_age(state_.averages);
  expire(position, choice);
  store();
  settled_ = state_;
  stored_since_settled_ = false;

  report_in(result, delete_expired(), options_.average.run);
  return result;
}

// These warnings come before anything is published, so that --strict can still stop the step.
Diagnostics SaveFolder::foresee_deletion(Position position, const Choice& choice) {
  Diagnostics found;
  if (options_.prune_inputs && options_.max_checkpoints_kept < 0) {
    found.add(Code::nothing_pruned,
              "--prune-inputs deletes nothing while --max-checkpoints-kept keeps all");
  }
  const RingState before = state_;
  sort_by_age(state_.averages);
  expire(position, choice);
  for (const auto* list : {&state_.averages, &state_.checkpoints}) {
    for (const Tracked& item : *list) {
      if (item.status == Status::expired && !may_delete(item)) warn_if_changed(item, found);
    }
  }
  state_ = before;
  return found;
}

void SaveFolder::expire(Position position, const Choice& choice) {
  std::erase_if(state_.checkpoints, [](const Tracked& item) { return !stamp_of(item.path); });
  if (options_.max_checkpoints_kept < 0) return;
  // An input may be a link to an older checkpoint, which must then stay too.
  std::set<fs::path> in_use;
  for (const Choice::Input& input : choice.inputs) in_use.insert(resolved(input.path));
  const auto expire_beyond = [&](std::vector<Tracked>& list, int64_t kept) {
    for (auto item = list.begin(); list.end() - item > kept; ++item) {
      const bool just_made = is_live(*item) && item->position == position;
      if (!just_made && !in_use.contains(resolved(item->path))) item->status = Status::expired;
    }
  };
  expire_beyond(state_.averages, options_.max_checkpoints_kept);
  if (options_.prune_inputs) {
    expire_beyond(state_.checkpoints, std::max(options_.window, options_.max_checkpoints_kept));
  }
}

Diagnostics SaveFolder::delete_expired() {
  Diagnostics found;
  const auto deleted = [&](const Tracked& item) {
    if (item.status != Status::expired) return false;
    try {
      if (may_delete(item)) {
        remove_checkpoint(item.path);
      } else {
        warn_if_changed(item, found);
      }
      return true;
    } catch (const Error& error) {
      // The average is safe, and the next step tries again.
      found.add(Code::not_deleted, "{}", error.what());
      return false;
    }
  };
  if (std::erase_if(state_.averages, deleted) + std::erase_if(state_.checkpoints, deleted) > 0) {
    settled_ = state_;
    store();
  }
  return found;
}

void SaveFolder::mark_announced(const fs::path& average) {
  for (Tracked& item : state_.averages) {
    if (item.path == place_of(average) && is_live(item)) item.status = Status::current;
  }
  settled_ = state_;
  store();
}

void SaveFolder::store() {
  stored_since_settled_ = true;
  write_atomically(options_.save_dir / RingState::kFileName, state_.to_json(),
                   options_.average.run.fsync);
}

void SaveFolder::roll_back() {
  // An average that was published before the failure is ours to delete in time, so it stays known.
  const auto is_published = [](const Tracked& item) {
    return is_live(item) && is_our_output(item.path);
  };
  const auto is_new = [&](const Tracked& item) {
    return std::ranges::count(settled_.averages, item.path, &Tracked::path) == 0;
  };
  if (std::ranges::any_of(state_.averages,
                          [&](const auto& item) { return is_new(item) && is_published(item); })) {
    return;
  }
  state_ = settled_;
  try {
    if (stored_since_settled_) store();
  } catch (const Error&) {
    return;  // The disk holds what a kill would have left, which the next step copes with.
  }
}

}  // namespace ckavg
