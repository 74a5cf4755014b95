#include "commands/ring/one_model.h"

#include "base/fail.h"
#include "base/text.h"
#include "select/checkpoint_cache.h"
#include "select/names.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Returns whether two names differ in more than their step, like "generator_3.pt" and
// "discriminator_3.pt", or "fold0_3.pt" and "fold1_3.pt".
bool have_different_name_patterns(const Location& a, const Location& b) {
  const std::vector<Name> names = read_names({a.filename(), b.filename()});
  return names[0].words != names[1].words || names[0].identity != names[1].identity;
}

// Returns whether a different name is evidence of a different model. That is not so if the ring's
// two newest names already differ, as names that contain a hash always do.
bool names_identify_model(const RingState& state) {
  const std::vector<Tracked>& all = state.checkpoints;
  return all.size() < 2 || !have_different_name_patterns(all.back().path, all[all.size() - 2].path);
}

// Returns whether `arrival` continues a folder whose checkpoints the ring has abandoned. That
// happens when two trainings, each in its own folder, take turns calling the same ring.
bool continues_abandoned(const RingState& state, const Location& arrival, Position position) {
  const auto is_beside = [&](const Tracked& item) {
    return item.path.parent_path() == arrival.parent_path();
  };
  const Tracked* newest = nullptr;
  for (const Tracked& item : state.checkpoints) {
    if (is_beside(item) && (newest == nullptr || item.position >= newest->position)) newest = &item;
  }
  return newest != nullptr && !is_beside(state.checkpoints.back()) &&
         (newest->status == Tracked::Status::abandoned ||
          newest->status == Tracked::Status::spared) &&
         newest->position < position && is_taken(newest->path);
}

}  // namespace

void check_one_model(const RingState& state, CheckpointOnDisk& arrival, Position position,
                     const Recipe& recipe) {
  if (state.checkpoints.empty() || !state.checkpoints.back().is_live()) return;
  const Tracked& newest = state.checkpoints.back();
  const Location& path = arrival.path();
  const bool goes_on = position > newest.position;
  const bool is_beside = path.parent_path() == newest.path.parent_path();
  const bool is_named_apart =
      have_different_name_patterns(path, newest.path) && names_identify_model(state);
  if (newest.is_at(path) || (goes_on && is_beside && !is_named_apart)) return;
  if (arrival.has_weights_of(newest) ||
      !CheckpointOnDisk(newest.path, recipe.execution.run).has_weights_of(newest)) {
    return;
  }

  const auto refuse_if = [&](bool is_so, std::string_view evidence) {
    if (!is_so) return;
    fail(ErrorKind::mismatch,
         "{} is not of the same model as {}, which is in this ring: {}. Give each model a "
         "--save-dir of its own, or delete {} to start afresh",
         quote(path.native()), quote(newest.path.native()), evidence, RingState::kFileName);
  };
  const Likeness likeness = CheckpointCache().compare({.path = newest.path}, {.path = path});
  // With --key, --include or --exclude, the tensors that are not averaged may differ.
  const bool must_match = !recipe.tensors.are_chosen();
  refuse_if(likeness == Likeness::other_model && must_match, "they have different tensors");
  refuse_if(likeness == Likeness::unrelated && (is_named_apart || (!is_beside && !goes_on)),
            "their weights have nothing in common");
  refuse_if(is_named_apart && position == newest.position,
            "they are named differently, and are at the same point of training");
  refuse_if(continues_abandoned(state, path, position), "their folders take turns");
}

}  // namespace ckavg
