// Drives the ring and `watch` through random histories on the memory store, and holds each step
// against a model of what docs/training-loops.md allows. CKAVG_HISTORIES sets how many.
//
// Every save has a weight of its own, so an average's value shows which checkpoints went into it.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <ranges>
#include <thread>

#include "base/text.h"
#include "ckavg/ring.h"
#include "small_checkpoints.h"
#include "store/memory/memory_store.h"
#include "testing.h"

namespace ckavg {
namespace {

using Files = std::map<std::string, std::string>;

// Not an Error, so that nothing in ckavg can tidy up after it.
struct Killed {};

struct Save {
  int64_t step = 0;
  float weight = 0;
  std::string path;           // Of the file that holds the weight.
  bool is_abandoned = false;  // Training was resumed from before it.
  bool is_uncertain = false;  // Its call failed, so the ring may or may not know it.
  bool is_reported = false;   // ckavg has been shown it.
};

class History {
 public:
  History(unsigned seed, bool is_watch) : random_(seed), is_watch_(is_watch) {
    store_.has_locks = chance(50);
    are_folders_ = chance(40);
    is_apart_ = is_watch || chance(50);
    window_ = between(1, 4);
    kept_ = chance(20) ? -1 : between(1, 3);
    prunes_ = !is_watch && kept_ > 0 && chance(70);
  }

  void play() {
    for (int event = 0; event < 25 && !testing::Test::HasFailure(); ++event) {
      const int64_t dice = between(0, 99);
      if (dice < 45 || lineage().size() < 2) {
        save_and_report();
      } else if (dice < 53) {
        save_and_be_killed();
      } else if (dice < 60) {
        save_twice_and_report_at_once();
      } else if (dice < 66) {
        go_back_to(lineage()[pick(lineage().size() - 1)]->step);
      } else if (dice < 69) {
        go_back_to(0);
      } else if (dice < 76) {
        rotate();
      } else if (dice < 83) {
        edit_beside_weights();
      } else if (dice < 89) {
        fine_tune_an_average();
      } else if (dice < 94) {
        link_to_a_checkpoint();
      } else {
        copy_folder();
      }
    }
    if (testing::Test::HasFailure()) {
      ADD_FAILURE() << fmt::format("window {}, kept {}, prunes {}, folders {}, locks {}:\n{}",
                                   window_, kept_, prunes_, are_folders_, store_.has_locks,
                                   join(log_, "\n"));
    }
  }

  int averages_checked = 0;
  int deletions_checked = 0;

 private:
  // The trainer, and its user.

  Save& save() {
    const float weight = static_cast<float>(12 * between(1, 1000) + 12000 * std::ssize(saves_));
    const std::string name = fmt::format("{}/step_{}", run_, ++step_);
    const std::string path = name + (are_folders_ ? "/model.safetensors" : ".safetensors");
    store_.write(path, checkpoint_bytes(weight));
    if (are_folders_) store_.write(name + "/notes.txt", "as saved");
    release(checkpoint_of(path));
    log_.push_back(fmt::format("save {} = {}", path, weight));
    return saves_.emplace_back(Save{.step = step_, .weight = weight, .path = path});
  }

  void save_and_report() {
    Save& saved = save();
    report({&saved}, [&] { call(saved); });
  }

  void save_and_be_killed() {
    Save& saved = save();
    std::atomic<int64_t> operations_left = between(0, is_watch_ ? 400 : 120);
    const bool is_kill = chance(70);
    log_.push_back(fmt::format("{} after {}", is_kill ? "kill" : "fail", operations_left.load()));
    store_.before = [&](std::string_view, const Location&) {
      const int64_t left = operations_left--;
      if (is_kill && left <= 0) throw Killed();
      if (left == 0) throw Error(ErrorKind::io, "the disk failed");
    };
    is_disturbed_ = true;
    report({&saved}, [&] { call(saved); });
    // A trainer that is started again repeats the call, or it may not.
    if (is_watch_ || chance(50)) report({&saved}, [&] { call(saved); });
  }

  void save_twice_and_report_at_once() {
    Save& first = save();
    Save& second = save();
    // Two watchers are refused where locks work, and a ring's second caller would wait.
    const bool can_interleave = !store_.has_locks;
    report({&first, &second}, [&] {
      if (!can_interleave && is_watch_) return call(second);
      is_racing_ = true;
      if (!can_interleave) return call_on_two_threads(first, second);
      const bool is_in_turn = chance(50);
      interleave(is_in_turn ? second : first, is_in_turn ? first : second);
    });
  }

  void call_on_two_threads(const Save& first, const Save& second) {
    store_.before = [](std::string_view operation, const Location&) {
      if (operation == "commit") std::this_thread::sleep_for(std::chrono::microseconds(200));
    };
    const std::jthread other([&] { call(first); });
    call(second);
  }

  // The whole of one call happens between two operations of the other.
  void interleave(const Save& outer, const Save& inner) {
    std::atomic<int64_t> operations_left = between(0, is_watch_ ? 400 : 120);
    log_.push_back(
        fmt::format("call {} within {} after {}", inner.step, outer.step, operations_left.load()));
    store_.before = [&](std::string_view operation, const Location&) {
      if (operation != "read" && operations_left-- == 0) call(inner);
    };
    call(outer);
    store_.before = nullptr;
    if (operations_left >= 0) call(inner);
  }

  // The trainer overwrites its later checkpoints only as it reaches them.
  void go_back_to(int64_t step) {
    log_.push_back(fmt::format("go back to {}", step));
    // Only a ring that knows of a checkpoint can notice that it is replaced.
    if (lineage().back()->is_uncertain) return;
    Files finished;
    for (const Save* old : lineage()) {
      if (old->is_reported) finished.merge(store_.contents(average_of(*old)));
    }
    for (Save& old : saves_) old.is_abandoned = old.is_abandoned || old.step > step;
    step_ = step;
    Save& saved = save();
    report({&saved}, [&] { call(saved); }, true);
    // Where the ring has pruned all that came before, it can only count from the start again.
    for (Save& old : saves_)
      old.is_uncertain = old.is_uncertain || (&old != &saved && has_said("restarted"));
    if (step > 0) return;
    // A finished run stays, but for the checkpoints that the trainer itself overwrites.
    precious_.insert(finished.begin(), finished.end());
  }

  void rotate() {
    std::vector<const Save*> all = lineage();
    all.resize(all.size() - std::min<size_t>(all.size(), static_cast<size_t>(between(1, 4))));
    const bool keeps_its_best = chance(30);
    for (const Save* old : all | std::views::drop(keeps_its_best ? 1 : 0)) {
      if (!old->path.starts_with(run_)) continue;
      log_.push_back("rotate " + old->path);
      store_.erase(checkpoint_of(old->path));
      release(checkpoint_of(old->path));
    }
  }

  void edit_beside_weights() {
    const Save& chosen = *lineage()[pick(lineage().size())];
    if (!is_intact(chosen) || chosen.is_uncertain || !chosen.path.starts_with(run_)) return;
    const std::string mark = fmt::format(R"({{"edit":"{}"}})", log_.size());
    const std::string path = are_folders_ ? checkpoint_of(chosen.path) + "/notes.txt" : chosen.path;
    const std::string bytes = are_folders_ ? mark : checkpoint_bytes(chosen.weight, mark);
    log_.push_back("edit " + path);
    store_.write(path, bytes);
    release(path);
    precious_.emplace(path, bytes);
  }

  void fine_tune_an_average() {
    const std::vector<std::string> averages = averages_now();
    if (averages.empty()) return;
    const std::string& path = averages[pick(averages.size())];
    const std::string bytes = checkpoint_bytes(-static_cast<float>(log_.size()));
    log_.push_back("fine-tune " + path);
    release(path);
    store_.write(path, bytes);
    precious_.emplace(path, bytes);
  }

  void link_to_a_checkpoint() {
    const Save& chosen = *lineage()[pick(lineage().size())];
    if (is_watch_ || !is_intact(chosen) || !chosen.path.starts_with(run_)) return;
    log_.push_back("link to " + chosen.path);
    store_.link(run_ + "/best", checkpoint_of(chosen.path));
    linked_ = chosen.path;
  }

  // Training goes on in the copy. The original must never be touched again.
  void copy_folder() {
    const std::string old_home = home_;
    const std::string old_run = run_;
    home_ = fmt::format("mem://disk/copy{}", log_.size());
    const bool takes_run = is_watch_ || !is_apart_ || chance(50);
    log_.push_back(fmt::format("copy to {}, with the run: {}", home_, takes_run));
    run_ = home_ + "/run";
    if (takes_run) store_.copy(old_run, run_);
    if (is_apart_) store_.copy(old_home + "/averages", save_dir());
    store_.erase(run_ + "/best");
    linked_.clear();
    const auto copied = [&](const std::string& path) {
      return home_ + path.substr(old_home.size());
    };
    for (const auto& [path, bytes] : std::multimap(precious_)) {
      if (path.starts_with(old_home + '/') && is_there(copied(path)))
        precious_.emplace(copied(path), bytes);
    }
    for (Save& old : saves_) {
      if (takes_run && old.path.starts_with(old_run + '/')) old.path = copied(old.path);
    }
    for (const auto& file : store_.contents(old_home)) originals_.insert(file);
  }

  // ckavg, and what is asked of it.

  void call(const Save& saved) {
    RingOptions options{.save_dir = save_dir(),
                        .window = window_,
                        .max_checkpoints_kept = kept_,
                        .prune_inputs = prunes_};
    options.average.run.threads = 1;
    const auto keep = [&](const AverageResult& result) {
      const std::scoped_lock lock(mutex_);
      results_.push_back(result);
    };
    try {
      if (!is_watch_) return keep(ring({checkpoint_of(saved.path)}, 0, saved.step, options));
      watch(run_, {.ring = options, .poll_seconds = 0, .idle_exit_seconds = 0, .on_average = keep});
    } catch (const Killed&) {
      has_failed_ = true;
    } catch (const Error& error) {
      has_failed_ = true;
      const std::scoped_lock lock(mutex_);
      log_.emplace_back(error.what());
      // Without locks, one caller may prune what the other is about to open.
      const bool is_excused = is_disturbed_ || (is_racing_ && !store_.has_locks);
      EXPECT_TRUE(is_excused && error.kind() == ErrorKind::io) << error.what();
    }
  }

  void report(const std::vector<Save*>& saved, const std::function<void()>& calls,
              bool goes_back = false) {
    const Files before = store_.contents("mem://disk");
    results_.clear();
    has_failed_ = false;
    calls();
    store_.before = nullptr;
    for (Save* one : saved) {
      one->is_uncertain = has_failed_ && !one->is_reported;
      one->is_reported = one->is_reported || !has_failed_;
    }
    for (const AverageResult& result : results_) {
      log_.push_back(fmt::format("  {} {}", result.output.native(), result.warnings));
      if (!result.inputs.empty()) check_average(result, before);
    }
    if (!has_failed_) check_newest_is_there(*saved.back());
    if (goes_back) {
      EXPECT_TRUE(has_said("resumed") || has_said("restarted"));
    } else {
      EXPECT_FALSE(has_said("resumed") || has_said("restarted"));
    }
    check_nothing_is_lost(before);
    is_disturbed_ = is_racing_ = false;
  }

  void check_average(const AverageResult& result, const Files& before) {
    ++averages_checked;
    std::vector<const Save*> inputs;
    for (const AveragedInput& input : result.inputs) {
      const auto all = lineage();
      const float weight = weight_in(before.at(file_of(input.path)));
      const auto found = std::ranges::find(all, weight, &Save::weight);
      ASSERT_NE(found, all.end()) << input.path << " is not of this training";
      inputs.push_back(*found);
    }
    EXPECT_THAT(result.output.stem(),
                testing::Eq(fmt::format("averaged_checkpoint0_{}", inputs.front()->step)));
    EXPECT_LE(std::ssize(inputs), window_);
    float sum = 0;
    for (const Save* input : inputs) sum += input->weight;
    if (const std::string path = file_of(result.output); is_there(path) && !is_racing_) {
      EXPECT_EQ(weight_in(store_.contents(path).at(path)), sum / static_cast<float>(inputs.size()));
    }
    // Callers that come at once may each miss the other's checkpoint.
    if (!is_racing_) check_window(inputs, result, before);
  }

  // No newer checkpoint is passed over for an older, and a short window is warned of.
  void check_window(const std::vector<const Save*>& inputs, const AverageResult& result,
                    const Files& before) {
    const bool is_full = std::ssize(inputs) == window_;
    const bool is_warned = !result.warnings.empty();
    int64_t reported = 0;
    for (const Save* one : lineage()) {
      if (one->step > inputs.front()->step) continue;
      const bool is_input = std::ranges::count(inputs, one) > 0;
      reported += one->is_uncertain && !is_input ? 0 : 1;
      if (is_input || one->is_uncertain || !is_intact(*one, before)) continue;
      EXPECT_TRUE(one->step < inputs.back()->step && (is_full || is_warned))
          << "it lacks " << one->path;
    }
    if (!is_full && reported >= window_) {
      EXPECT_TRUE(is_warned) << result.output << " is short";
    }
  }

  void check_newest_is_there(const Save& newest) {
    EXPECT_TRUE(is_intact(newest));
    EXPECT_TRUE(is_there(average_of(newest)));
  }

  void check_nothing_is_lost(const Files& before) {
    const Files after = store_.contents("mem://disk");
    const auto is_somewhere_here = [&](const std::string& bytes) {
      return std::ranges::any_of(after, [&](const auto& file) {
        return file.first.starts_with(home_ + '/') && file.second == bytes;
      });
    };
    for (const auto& [path, bytes] : originals_) {
      EXPECT_TRUE(after.contains(path) && after.at(path) == bytes) << path << " is of the original";
    }
    for (const auto& [path, bytes] : precious_) {
      EXPECT_TRUE(!path.starts_with(home_ + '/') || is_somewhere_here(bytes))
          << path << " was the user's";
    }
    for (const auto& [path, bytes] : before) {
      if (after.contains(path) || !path.ends_with(".safetensors") || is_somewhere_here(bytes))
        continue;
      ++deletions_checked;
      log_.push_back("  deleted " + path);
      EXPECT_GT(kept_, 0) << path;
      if (contains(path, "averaged_")) {
        check_average_may_go(path);
      } else {
        check_checkpoint_may_go(path, bytes);
      }
    }
  }

  void check_average_may_go(const std::string& path) {
    const std::string name = checkpoint_of(path);
    const int64_t step = std::stoll(name.substr(name.rfind('_') + 1));
    const auto is_newer = [&](const Save* one) { return one->step > step; };
    const auto is_left_behind = [&](const Save& one) {
      return one.is_abandoned && one.step == step;
    };
    EXPECT_TRUE(std::ranges::count_if(lineage(), is_newer) >= kept_ ||
                std::ranges::any_of(saves_, is_left_behind))
        << path;
  }

  void check_checkpoint_may_go(const std::string& path, const std::string& bytes) {
    EXPECT_TRUE(prunes_ && path != linked_) << path;
    const auto gone = std::ranges::find(saves_, weight_in(bytes), &Save::weight);
    ASSERT_NE(gone, saves_.end());
    const auto is_newer = [&](const Save* one) { return one->step > gone->step; };
    EXPECT_TRUE(gone->is_abandoned ||
                std::ranges::count_if(lineage(), is_newer) >= std::max(window_, kept_))
        << path;
  }

  // Small helpers.

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
  }
  size_t pick(size_t count) { return random_() % count; }
  bool chance(int percent) { return between(0, 99) < percent; }

  [[nodiscard]] std::string save_dir() const { return is_apart_ ? home_ + "/averages" : run_; }
  [[nodiscard]] std::string checkpoint_of(const std::string& file) const {
    return are_folders_ ? file.substr(0, file.rfind('/')) : file;
  }
  [[nodiscard]] std::string file_of(const Location& checkpoint) const {
    return are_folders_ ? checkpoint / "model.safetensors" : checkpoint;
  }
  [[nodiscard]] std::string average_of(const Save& one) const {
    return fmt::format("{}/averaged_checkpoint0_{}{}.safetensors", save_dir(), one.step,
                       are_folders_ ? "/model" : "");
  }
  bool is_there(const std::string& path) { return !store_.contents(path).empty(); }
  bool is_intact(const Save& one) { return is_intact(one, store_.contents(one.path)); }
  static bool is_intact(const Save& one, const Files& files) {
    return files.contains(one.path) && weight_in(files.at(one.path)) == one.weight;
  }

  // The user has overwritten or deleted what was there.
  void release(const std::string& path) {
    std::erase_if(precious_, [&](const auto& file) {
      return file.first == path || file.first.starts_with(path + '/');
    });
    if (!linked_.empty() && checkpoint_of(linked_) == path && !is_there(path)) linked_.clear();
  }

  [[nodiscard]] std::vector<const Save*> lineage() const {
    std::vector<const Save*> live;
    for (const Save& one : saves_) {
      if (!one.is_abandoned) live.push_back(&one);
    }
    return live;
  }

  std::vector<std::string> averages_now() {
    std::vector<std::string> paths;
    for (const auto& [path, bytes] : store_.contents(save_dir())) {
      if (contains(path, "averaged_") && path.ends_with(".safetensors") && !contains(path, "kept"))
        paths.push_back(path);
    }
    return paths;
  }

  [[nodiscard]] bool has_said(const std::string& code) const {
    return std::ranges::any_of(results_, [&](const AverageResult& result) {
      return std::ranges::count(result.diagnostics, code, &Diagnostic::code) > 0;
    });
  }

  MemoryStore store_;
  std::mt19937_64 random_;
  bool is_watch_;
  bool are_folders_ = false;
  bool is_apart_ = false;  // The averages have a folder of their own.
  bool prunes_ = false;
  int64_t window_ = 1;
  int64_t kept_ = -1;

  std::string home_ = "mem://disk/first";
  std::string run_ = home_ + "/run";
  int64_t step_ = 0;
  std::deque<Save> saves_;
  std::multimap<std::string, std::string> precious_;  // These bytes must survive, under any name.
  Files originals_;                                   // These must stay just as they are.
  std::string linked_;

  // Of the present event.
  std::mutex mutex_;
  std::vector<AverageResult> results_;
  std::atomic<bool> has_failed_ = false;
  bool is_disturbed_ = false;
  bool is_racing_ = false;
  std::vector<std::string> log_;
};

class RandomHistories : public testing::TestWithParam<std::string> {};

TEST_P(RandomHistories, LoseNothingAndAverageTheRightInputs) {
  const char* chosen = std::getenv("CKAVG_HISTORIES");
  const int64_t count = parse_integer(chosen == nullptr ? "" : chosen).value_or(500);
  int averages = 0;
  int deletions = 0;
  for (unsigned seed = 0; seed < count && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    History history(seed, GetParam() == "watch");
    history.play();
    averages += history.averages_checked;
    deletions += history.deletions_checked;
  }
  fmt::print("{}: {} histories, {} averages, {} deletions\n", GetParam(), count, averages,
             deletions);
  EXPECT_GT(averages, 10 * count);
  EXPECT_GT(deletions, 3 * count);
}

INSTANTIATE_TEST_SUITE_P(, RandomHistories, testing::Values("ring", "watch"),
                         [](const auto& row) { return row.param; });

}  // namespace
}  // namespace ckavg
