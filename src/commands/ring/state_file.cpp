#include "commands/ring/state_file.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg {
namespace {

std::string read_if_there(const Location& file) {
  return status_of(file).kind == Status::Kind::absent ? "" : read_small_file(file);
}

// Fills in the times and numbers that version 1 of the state lacks. The state file's own time
// serves, since no file in the state was newer.
void upgrade(RingState& state, int64_t stored_at) {
  int64_t number = 0;
  for (Tracked& item : state.checkpoints) {
    if (item.is_live()) number = item.number = item.number > 0 ? item.number : number + 1;
  }
  for (auto* list : {&state.checkpoints, &state.averages}) {
    for (Tracked& item : *list) {
      if (item.modified == 0 && item.versions.empty() && item.contents.empty())
        item.modified = stored_at;
    }
  }
}

// Updates the state's paths after the save folder was moved or copied to `folder`.
void relocate(RingState& state, const Location& folder, const RunOptions& options) {
  const Location old_file = state.folder / RingState::kFileName;
  const bool is_copy = is_file(old_file) && !same_file(old_file, folder / RingState::kFileName);
  for (auto* list : {&state.checkpoints, &state.averages}) {
    for (Tracked& item : *list) {
      const auto follow = [&](const Location& path) {
        return absolute_normal(folder / path.lexically_relative(state.folder));
      };
      // A file outside the folder may have been moved along with the folder, or left behind.
      const bool is_inside = starts_with(item.path, state.folder);
      const bool came_along =
          is_inside || (&store_of(item.path) == &store_of(state.folder) &&
                        place_of(follow(item.path)) != item.path &&
                        CheckpointOnDisk(follow(item.path), options).has_weights_of(item));
      if (!came_along) {
        item.is_borrowed = item.is_borrowed || is_copy;
        continue;
      }
      item.path = place_of(follow(item.path));
      if (!item.link.empty()) item.link = follow(item.link);
      if (!item.fingerprint.empty()) item.modified = Inventory(item.path).modified();
    }
  }
  state.folder = folder;
}

// A step that was killed may have published its average without recording the fact.
void finish_killed_steps(RingState& state, const RunOptions& options) {
  std::vector<Tracked> published;
  std::erase_if(state.averages, [&](Tracked& item) {
    // Version 1 of the state marks a pending average by omitting the fingerprint.
    const bool is_undescribed = item.fingerprint.empty() && item.contents.empty();
    if (item.status != Tracked::Status::pending && !is_undescribed) {
      // A deleted running average keeps its entry, so that the next step can name it in a warning.
      const bool is_built_on = item.is_live() && !item.running.empty();
      return !is_built_on && !is_taken(item.path);
    }
    const CheckpointOnDisk found(item.path, options);
    if (is_undescribed && is_own_output(item.path))
      item.contents = found.files().read_contents(options);
    item.status =
        state.command == "watch" ? Tracked::Status::unannounced : Tracked::Status::current;
    if (found.is_unchanged_since(item)) published.push_back(item);
    return true;
  });
  for (const Tracked& item : published) enter(state.averages, item);
}

}  // namespace

StateFile::StateFile(Location folder, std::string command, const RunOptions& options)
    : folder_(std::move(folder)),
      file_(folder_ / RingState::kFileName),
      command_(std::move(command)),
      options_(options) {
  load();
}

// If loading throws, the state that was loaded before is unchanged.
void StateFile::load() {
  const Location home = resolved(folder_);
  const Status status = status_of(file_);
  std::string text = read_if_there(file_);
  RingState state = {.command = command_, .folder = home};
  if (status.kind != Status::Kind::absent || !text.empty()) {
    state = in_file(file_.native(), [&] { return RingState::parse(text); });
    if (state.command != command_) {
      fail(ErrorKind::usage, "{} is used by the command {}. Give {} a --save-dir of its own",
           quote(folder_.native()), quote(state.command), command_);
    }
    upgrade(state, status.version.modified);
    if (state.folder != home) relocate(state, home, options_);
    finish_killed_steps(state, options_);
  }
  state_ = std::move(state);
  text_ = std::move(text);
}

void StateFile::load_and_redo() {
  load();
  for (const Change& change : unstored_) change(state_);
}

void StateFile::apply(Change change) {
  change(state_);
  unstored_.push_back(std::move(change));
}

bool StateFile::try_to_write(const std::string& text) {
  const Snapshot seen = snapshot_of(file_);
  if (read_if_there(file_) != text_ || !write_small_file(file_, text, seen, options_.fsync)) {
    return false;
  }
  // If this text includes deferred changes that were already settled, restoring the previous text
  // would undo them, so that text is not saved for roll_back.
  if (!settled_text_ && settled_changes_ == 0) settled_text_ = text_;
  text_ = text;
  unstored_.clear();
  settled_changes_ = 0;
  return true;
}

bool StateFile::store() {
  if (unstored_.empty()) return false;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (try_to_write(state_.to_json())) return true;
    load_and_redo();
    settled_text_.reset();  // Restoring that text would undo the other caller's step.
  }
  fail_as_contended(file_);
}

bool StateFile::store_unless_conflict() {
  if (try_to_write(state_.to_json())) return true;
  unstored_.clear();
  settled_changes_ = 0;
  load();
  return false;
}

void StateFile::settle() {
  settled_changes_ = unstored_.size();
  settled_text_.reset();
}

void StateFile::roll_back() {
  unstored_.resize(settled_changes_);
  try {
    if (settled_text_) {
      const RingState empty = {.command = command_, .folder = state_.folder};
      try_to_write(settled_text_->empty() ? empty.to_json() : *settled_text_);
    }
    load_and_redo();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The file is now as a kill would have left it, and the next step recovers from that.
  }
  settled_text_.reset();
}

}  // namespace ckavg
