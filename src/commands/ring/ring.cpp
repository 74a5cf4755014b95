#include "ckavg/ring.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "base/fail.h"
#include "base/text.h"
#include "commands/ring/one_model.h"
#include "commands/ring/resuming.h"
#include "commands/ring/save_folder.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "select/listed.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Thrown when another caller has stored the state first, so that this call must start again.
struct StateConflict {};

// Returns `path` relative to the working directory if it is inside that directory, for messages and
// results.
Location as_shown(const Location& path) {
  const std::optional<Location> here = working_folder();
  return here && starts_with(path.parent_path(), *here) ? path.lexically_relative(*here) : path;
}

// One call of `ring`. The call changes the state in memory, and SaveFolder stores those changes
// along with the average.
class RingCall {
 public:
  RingCall(SaveFolder& folder, Position position, const RingOptions& options,
           Diagnostics diagnostics)
      : folder_(folder), position_(position), options_(options), found_(std::move(diagnostics)) {}

  AverageResult run(const std::vector<Location>& named) {
    enter_checkpoints(named);
    while (true) {
      std::deque<CheckpointOnDisk> window = take_window();
      try {
        return folder_.save_average(make_step(window));
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::corrupt || !abandon_damaged(window)) throw;
      }
    }
  }

 private:
  [[nodiscard]] const RingState& state() const { return folder_.state(); }
  [[nodiscard]] const RunOptions& run_options() const { return options_.average.run; }

  void enter_checkpoints(const std::vector<Location>& named) {
    // A link such as "last" will point elsewhere later, so its target is recorded.
    for (const Location& path : named) given_.push_back(resolved(path));
    CheckpointOnDisk newest(given_.back(), run_options());
    const std::vector<Location> companions(given_.begin(), given_.end() - 1);
    if (options_.resumed_from) {
      resume(declared_resumption(state(), *options_.resumed_from, given_), named.back());
      if (!companions.empty()) forget_all_but_given();
    }
    check_one_model(state(), newest, position_, folder_.recipe());
    if (const auto resumption =
            find_resumption(state(), newest, position_, run_options(), companions)) {
      resume(*resumption, named.back());
    }
    for (size_t i = 0; i < companions.size(); ++i) {
      CheckpointOnDisk companion(companions[i], run_options());
      enter_checkpoint(companion, named[i]);
    }
    if (const Tracked* original = find_original(newest)) {
      given_.back() = original->path;
    } else {
      enter_checkpoint(newest, named.back());
    }
  }

  void resume(const Resumption& resumption, const Location& arrival) {
    if (resumption.checkpoints.empty() && resumption.averages.empty() && resumption.is_declared)
      return;
    is_resumed_ = true;
    least_number_ = resumption.number;
    found_.add(resumption.warning(arrival));
    folder_.file().apply([resumption](RingState& state) { resumption.apply_to(state); });
  }

  // The given checkpoints may be copies of those that the ring has, which must not count twice.
  void forget_all_but_given() {
    least_number_ = std::max(least_number_, next_number(state(), position_));
    folder_.file().apply([given = given_](RingState& state) {
      for (Tracked& item : state.checkpoints) {
        if (item.is_live() && std::ranges::count(given, item.path) == 0)
          item.status = Tracked::Status::abandoned;
      }
      sort_by_age(state.checkpoints);
    });
  }

  // Returns the entry at this position that `copy` duplicates, as "best.pt" may, or null.
  const Tracked* find_original(CheckpointOnDisk& copy) const {
    for (const Tracked& item : state().checkpoints) {
      if (given_.size() == 1 && item.is_live() && item.position == position_ &&
          !item.is_at(copy.path()) && copy.has_weights_of(item) &&
          CheckpointOnDisk(item.path, run_options()).has_weights_of(item)) {
        return &item;
      }
    }
    return nullptr;
  }

  void enter_checkpoint(CheckpointOnDisk& on_disk, const Location& named) {
    const auto known = std::ranges::find(state().checkpoints, on_disk.path(), &Tracked::path);
    const bool is_known = known != state().checkpoints.end() && on_disk.has_weights_of(*known);
    const bool is_untouched = is_known && known->versions == on_disk.files().versions();
    Tracked item = is_untouched ? *known : on_disk.describe();
    item.position = position_;
    item.status = Tracked::Status::current;
    item.number = is_known && known->is_live() ? known->number : next_number(state(), position_);
    if (item.path == given_.back()) item.number = std::max(item.number, least_number_);
    item.is_borrowed = is_known && known->is_borrowed;
    if (place_of(named) != item.path) item.link = place_of(named);
    if (weighs_by_step()) record_steps(item);
    // Copying a run changes its files' versions. Only a digest of the contents can then prove that
    // a checkpoint is unchanged and may be deleted.
    if (options_.prune_inputs && item.contents.empty()) {
      item.contents = on_disk.files().read_contents(run_options());
    }
    folder_.file().apply([item](RingState& state) { enter(state.checkpoints, item); });
  }

  [[nodiscard]] bool weighs_by_step() const {
    return folder_.recipe().weighing.rule.needs_previous_step();
  }

  // Returns the recorded step or else, if the checkpoint still exists, the step stored in it.
  [[nodiscard]] std::optional<int64_t> step_of_entry(const Tracked& item) const {
    if (item.step || !CheckpointOnDisk(item.path, run_options()).has_weights_of(item))
      return item.step;
    return step_of(item.path, read_facts(item.path, read_metadata(item.path)));
  }

  // Returns the step of the live checkpoint before `item`, if the ring knows that step.
  [[nodiscard]] std::optional<int64_t> find_step_before(const Tracked& item) const {
    std::optional<int64_t> found = item.step_before;
    for (const Tracked& other : std::views::reverse(state().checkpoints)) {
      if (!other.is_live() || other.position > item.position || other.number >= item.number)
        continue;
      found = std::max(found, step_of_entry(other));
      break;
    }
    return found < step_of_entry(item) ? found : std::nullopt;
  }

  void record_steps(Tracked& item) const {
    item.step = step_of_entry(item);
    item.step_before = find_step_before(item);
  }

  // Sets `step_before` of the window's oldest checkpoint, whose weight covers the steps since the
  // checkpoint before it.
  void add_step_before(Choice& choice) const {
    Choice::Input& input = choice.inputs.back();
    const auto oldest =
        std::ranges::find(state().checkpoints, place_of(input.path), &Tracked::path);
    if (oldest == state().checkpoints.end()) return;
    input.step_before = find_step_before(*oldest);
    if (input.step_before || oldest->number < 2 || choice.inputs.size() < 2) return;
    choice.diagnostics.add(
        Code::long_first_step,
        "the checkpoint before {} was deleted before the ring learnt its step, so "
        "{} stands for all the steps from the start",
        quote(input.path.native()), quote(base_name(input.path)));
  }

  // A selection applies only to the checkpoints that this call names. Warns if the window also
  // takes checkpoints from earlier calls.
  void warn_if_selection_is_undone(Choice& choice) const {
    const Selection& selection = options_.average.selection;
    const auto is_given = [&](const Choice::Input& input) {
      return std::ranges::count(given_, place_of(input.path)) > 0;
    };
    if ((!uses_metric(selection) && selection.min_gap == 0) ||
        std::ranges::all_of(choice.inputs, is_given))
      return;
    choice.diagnostics.add(Code::no_effect,
                           "{} has no effect on the checkpoints that the window takes from earlier "
                           "calls. To choose from the whole run at each step, use watch",
                           selection.min_gap > 0 ? "--min-gap"
                           : selection.best      ? "--best"
                                                 : "--until best");
  }

  // Returns the window, oldest first: the newest checkpoints up to this position. Any that was
  // deleted or overwritten is abandoned with a warning.
  std::deque<CheckpointOnDisk> take_window() {
    std::vector<Tracked> newest;
    for (const Tracked& item : std::views::reverse(state().checkpoints)) {
      if (std::ssize(newest) == options_.window) break;
      if (item.is_live() && item.position <= position_) newest.push_back(item);
    }
    std::deque<CheckpointOnDisk> window;
    for (const Tracked& item : std::views::reverse(newest)) {
      if (window.emplace_back(as_shown(item.path), run_options()).has_weights_of(item)) continue;
      window.pop_back();
      found_.add(Code::input_left_out, "{} was deleted or overwritten, so it is left out",
                 quote(item.path.native()));
      abandon(item.path);
    }
    if (window.empty() || place_of(window.back().path()) != given_.back()) {
      fail(ErrorKind::io, "{} changed while it was being read", quote(given_.back().native()));
    }
    newest_ = newest.front();
    return window;
  }

  Step make_step(const std::deque<CheckpointOnDisk>& window) {
    Step step{.position = position_};
    std::vector<Location> paths;
    for (const CheckpointOnDisk& input : window) {
      step.inputs.push_back(&input);
      paths.push_back(input.path());
    }
    step.choice = Choice::newest_first(paths);
    step.choice.diagnostics = found_;
    if (weighs_by_step()) add_step_before(step.choice);
    warn_if_selection_is_undone(step.choice);
    check_window(newest_, window.size(), options_.window, step.choice.diagnostics);
    const bool is_at_end = position_.offset == Position::kEnd;
    step.stem = fmt::format("averaged_checkpoint{}_{}", position_.epoch,
                            is_at_end ? "None" : std::to_string(position_.offset));
    // Storing the state before writing keeps the checkpoint in later windows even if this step is
    // killed. A resumption is stored only at the end. Otherwise, after a kill, the next call would
    // prune the abandoned files although no warning had been shown.
    step.before_writing = [this] {
      folder_.forget_deleted_checkpoints();
      if (!is_resumed_ && !folder_.file().store_unless_conflict()) throw StateConflict();
    };
    return step;
  }

  // Abandons the window's damaged checkpoints from earlier calls, and returns whether there were
  // any. Otherwise one damaged file would fail every step for as long as it is in the window.
  bool abandon_damaged(const std::deque<CheckpointOnDisk>& window) {
    bool is_any = false;
    for (const CheckpointOnDisk& input : window) {
      const Location place = place_of(input.path());
      if (std::ranges::count(given_, place) > 0) continue;
      if (const std::optional<std::string> damage = input.find_damage()) {
        found_.add(Code::input_left_out, "left out: {}", *damage);
        abandon(place);
        is_any = true;
      }
    }
    return is_any;
  }

  void abandon(const Location& checkpoint) {
    folder_.file().apply([checkpoint](RingState& state) {
      for (Tracked& item : state.checkpoints) {
        if (item.is_at(checkpoint)) item.status = Tracked::Status::abandoned;
      }
      sort_by_age(state.checkpoints);
    });
  }

  SaveFolder& folder_;
  Position position_;
  const RingOptions& options_;
  Diagnostics found_;
  std::vector<Location> given_;  // The checkpoints that this call names, with links resolved.
  Tracked newest_;
  bool is_resumed_ = false;
  int64_t least_number_ = 0;
};

}  // namespace

AverageResult ring(const std::vector<Location>& checkpoints, int64_t epoch,
                   std::optional<int64_t> offset, const RingOptions& options) {
  const StoreScope scope(options.average.run);
  Recipe recipe = resolve(options);
  Choice choice = choose(checkpoints, options.average.selection);
  std::ranges::sort(choice.inputs, {}, &Choice::Input::rank);
  std::vector<Location> named;
  for (const Choice::Input& input : choice.inputs) {
    // The ring may later delete any path that it records, so the path must be a checkpoint. If it
    // is not, open_checkpoint throws with the reason.
    if (!looks_like_checkpoint(input.path)) open_checkpoint(input.path);
    if (is_within(options.save_dir, input.path)) {
      fail(ErrorKind::usage, "--save-dir is inside the checkpoint {}", quote(input.path.native()));
    }
    named.push_back(input.path);
  }

  if (!options.running.empty() && named.size() > 1) {
    fail(ErrorKind::usage, "--running takes one checkpoint at each call");
  }
  SaveFolder folder(options, std::move(recipe), "ring",
                    [&] { check_interrupt(options.average.run); });
  const Position position = {epoch, offset.value_or(Position::kEnd)};
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    try {
      return RingCall(folder, position, options, choice.diagnostics).run(named);
    } catch (const StateConflict&) {
      continue;
    } catch (const Error&) {
      folder.file().roll_back();
      throw;
    }
  }
  fail_as_contended(options.save_dir / RingState::kFileName);
}

}  // namespace ckavg
