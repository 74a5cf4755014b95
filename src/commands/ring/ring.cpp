#include "ckavg/ring.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/text.h"
#include "commands/ring/save_folder.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "publish/on_disk.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// The newest checkpoints up to `position` that are still what they were, oldest first.
std::vector<fs::path> take_window(SaveFolder& folder, Position position, int64_t size,
                                  Diagnostics& diagnostics) {
  std::vector<Tracked> newest;
  for (const Tracked& item : std::views::reverse(folder.state().checkpoints)) {
    if (std::ssize(newest) == size) break;
    if (item.status == Tracked::Status::current && item.position <= position) {
      newest.push_back(item);
    }
  }
  std::vector<fs::path> window;
  for (const Tracked& item : std::views::reverse(newest)) {
    if (item.is_intact()) {
      std::error_code is_deleted;
      const fs::path here = fs::current_path(is_deleted);
      const bool nearby = !is_deleted && is_within(item.path.parent_path(), here);
      window.push_back(nearby ? item.path.lexically_relative(here) : item.path);
    } else {
      diagnostics.add(Code::input_left_out, "{} was deleted or overwritten, so it is left out",
                      quote(item.path.native()));
      folder.abandon(item.path);
    }
  }
  return window;
}

// One damaged file must not stop every step for as long as it is in the window.
bool abandon_damaged(SaveFolder& folder, const std::vector<fs::path>& window,
                     const std::vector<fs::path>& given, const RunOptions& options,
                     Diagnostics& diagnostics) {
  bool found = false;
  for (const fs::path& path : window) {
    if (std::ranges::count(given, place_of(path), place_of) > 0) continue;
    if (const std::optional<std::string> damage = find_damage(path, options)) {
      diagnostics.add(Code::input_left_out, "left out: {}", *damage);
      found = true;
      folder.abandon(path);
    }
  }
  return found;
}

AverageResult step(SaveFolder& folder, const std::vector<fs::path>& given, Position position,
                   const RingOptions& options, Diagnostics diagnostics) {
  const std::string stem =
      fmt::format("averaged_checkpoint{}_{}", position.epoch,
                  position.offset == Position::kEnd ? "None" : std::to_string(position.offset));
  folder.append(given, position);
  while (true) {
    const std::vector<fs::path> window = take_window(folder, position, options.window, diagnostics);
    if (window.empty() || place_of(window.back()) != place_of(given.back())) {
      fail(ErrorKind::io, "{} changed while it was being read", quote(given.back().native()));
    }
    Choice choice = Choice::newest_first(window);
    choice.diagnostics = diagnostics;
    try {
      return folder.save_average(choice, position, stem);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt ||
          !abandon_damaged(folder, window, given, options.average.run, diagnostics)) {
        throw;
      }
    }
  }
}

}  // namespace

AverageResult ring(const std::vector<fs::path>& checkpoints, int64_t epoch,
                   std::optional<int64_t> offset, const RingOptions& options) {
  check_options(options);
  Choice choice = choose(checkpoints, options.average.selection);
  std::ranges::sort(choice.inputs, {}, &Choice::Input::rank);
  std::vector<fs::path> given;
  for (const Choice::Input& input : choice.inputs) {
    // What the ring records it may delete, so it must be a checkpoint. Opening says why it is not.
    if (!looks_like_checkpoint(input.path)) open_checkpoint(input.path);
    if (is_within(options.save_dir, input.path)) {
      fail(ErrorKind::usage, "--save-dir is inside the checkpoint {}", quote(input.path.native()));
    }
    given.push_back(input.path);
  }

  SaveFolder folder(options, "ring", [&] { check_interrupt(options.average.run); });
  try {
    return step(folder, given, {epoch, offset.value_or(Position::kEnd)}, options,
                choice.diagnostics);
  } catch (const Error&) {
    folder.roll_back();
    throw;
  }
}

}  // namespace ckavg
