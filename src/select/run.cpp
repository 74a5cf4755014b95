#include "select/run.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "formats/tensorflow/bundle.h"
#include "formats/tensorflow/state_file.h"
#include "io/input_file.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Kind = Name::Kind;

bool is_copy(const Member& member) { return member.name.kind == Kind::copy; }

// A framework's file that is empty is one whose save was cut short, not a stray.
bool is_candidate(const fs::path& path, const Name& name) {
  if (name.kind == Kind::numbered || name.kind == Kind::copy) return true;
  return name.kind != Kind::other && looks_like_checkpoint(path);
}

// The names in a folder, where a bundle's files count as the one name of their prefix.
std::vector<std::string> checkpoint_names(const fs::path& folder) {
  const std::vector<std::string> files = list_folder(folder);
  std::vector<std::string> names;
  for (const std::string& file : files) {
    const std::optional<std::string> prefix = tensorflow::prefix_of(file);
    if (!prefix || !std::ranges::binary_search(files, *prefix + ".index")) {
      names.push_back(file);
    } else if (file.ends_with(".index")) {
      names.push_back(*prefix);
    }
  }
  return names;
}

// Lightning and torchtitan keep the checkpoints a level or more below what users call the run.
fs::path descend(const fs::path& folder) {
  static const Pattern inner(R"(checkpoints?|lightning_logs|version_\d+)");
  std::vector<fs::path> below;
  for (const std::string& name : checkpoint_names(folder)) {
    if (inner.match(name) && is_folder(folder / name)) {
      below.push_back(folder / name);
    } else if (is_candidate(folder / name, parse_name(name))) {
      return folder;
    }
  }
  return below.size() == 1 ? descend(below.front()) : folder;
}

class Scanner {
 public:
  Scanner(const std::string& pattern, const FactsReader& read) : read_(read) {
    if (!pattern.empty()) pattern_.emplace(pattern);
  }

  Run scan(const std::vector<fs::path>& inputs) && {
    if (inputs.size() == 1 && is_folder(inputs.front())) {
      add_folder(pattern_ ? inputs.front() : descend(inputs.front()));
    } else {
      run_.label = "the inputs";
      for (const fs::path& path : inputs) add_listed(path);
    }
    keep_one_series();
    order();
    merge_repeats();
    for (const auto& [reason, names] : passed_over_) {
      run_.notes.push_back(fmt::format("passed over {}: {}", reason, quote_some(names, 5)));
    }
    return std::move(run_);
  }

 private:
  [[nodiscard]] Name name_of(const std::string& text) const {
    if (!pattern_) return parse_name(text);
    const std::optional<Pattern::Groups> groups = pattern_->match(text);
    if (!groups) return {.kind = Kind::other};
    const std::optional<int64_t> step = parse_integer(groups->front());
    if (!step) {
      fail(ErrorKind::selection, "--pattern's group takes {} from {}, which is not a whole number",
           quote(groups->front()), quote(text));
    }
    return {.kind = Kind::numbered, .step = step, .metrics = parse_name(text).metrics};
  }

  void add_folder(const fs::path& folder) {
    run_.label = quote(folder.native());
    for (const std::string& text : checkpoint_names(folder)) {
      const Name name = name_of(text);
      if (is_candidate(folder / text, name)) {
        add(folder / text, name);
      } else if (!text.starts_with('.') && text != tensorflow::kStateFile) {
        pass_over(pattern_ ? "what --pattern does not match" : "what is not a checkpoint", text);
      }
    }
    // TensorFlow's state file names the latest. Any later one is unfinished, or from before a
    // restart.
    const std::string latest = tensorflow::read_state(folder).latest;
    if (const Name last = name_of(latest); last.step && is_file(folder / (latest + ".index"))) {
      remove_if(
          [&](const Member& member) {
            return member.name.series == last.series && member.name.step > last.step;
          },
          "what is later than the latest in the file 'checkpoint'");
    }
    const auto by_epoch = read_epoch_metrics(folder);
    for (Member& member : run_.members) {
      const auto found = member.name.epoch ? by_epoch.find(*member.name.epoch) : by_epoch.end();
      if (found != by_epoch.end())
        member.facts.metrics.insert(found->second.begin(), found->second.end());
    }
  }

  void add_listed(const fs::path& path) {
    const std::string text = base_name(path);
    const Name name = name_of(tensorflow::prefix_of(text).value_or(text));
    if (name.kind == Kind::other) {
      pass_over("what is not one of the series", base_name(path));
      return;
    }
    if (!looks_like_checkpoint(path)) open_checkpoint(path);  // It says what is wrong.
    add(path, name);
  }

  void add(const fs::path& path, const Name& name) {
    Member member{.path = path, .name = name};
    try {
      std::optional<Facts> facts = read_ ? read_(path) : read_facts(path, read_metadata(path));
      if (!facts) return;
      member.facts = std::move(*facts);
    } catch (const Error& error) {
      member.problem = error;
    }
    // A name's value is rounded, so the stored one is the better.
    member.facts.metrics.insert(name.metrics.begin(), name.metrics.end());
    if (member.facts.is_average || name.kind == Kind::average) {
      pass_over("earlier averages", base_name(path));
    } else if (name.kind == Kind::unknown) {
      pass_over("what has no step in its name", base_name(path));
    } else {
      run_.members.push_back(std::move(member));
    }
  }

  void keep_one_series() {
    std::map<std::string, std::vector<std::string>> series;
    for (const Member& member : run_.members) {
      if (!is_copy(member)) series[member.name.series].push_back(base_name(member.path));
    }
    // One file with a number in its name, beside a real series, is a stray such as "init_v2.pt".
    const auto is_lone = [&](const Member& member) {
      return member.name.kind == Kind::guessed && series.at(member.name.series).size() == 1;
    };
    if (std::ranges::any_of(run_.members,
                            [&](const auto& m) { return !is_copy(m) && !is_lone(m); })) {
      for (const Member& member : remove_if(is_lone, "what is not one of the series")) {
        series.erase(member.name.series);
      }
    }
    if (series.size() < 2) return;
    std::string shown;
    for (auto next = series.begin(); next != series.end() && shown.size() < 500; ++next) {
      shown += "\n  " + quote_some(next->second);
    }
    fail(ErrorKind::selection,
         "there are {} series of checkpoints in {}:{}\n  Choose one with --pattern, or list the "
         "checkpoints",
         series.size(), run_.label, shown);
  }

  // A guessed scheme's stored "step" could count anything, so there the name is trusted first.
  static std::optional<int64_t> known_step(const Member& member) {
    return member.name.step ? member.name.step : member.facts.step;
  }

  static std::optional<int64_t> known_epoch(const Member& member) {
    return member.name.epoch ? member.name.epoch : member.facts.epoch;
  }

  [[nodiscard]] bool all_have(std::optional<int64_t> (*number)(const Member&)) const {
    const bool only_copies = std::ranges::all_of(run_.members, is_copy);
    return std::ranges::all_of(run_.members, [&](const Member& member) {
      return number(member) || (is_copy(member) && (!only_copies || member.problem));
    });
  }

  // Steps that stand still while the epochs go on are no count of progress.
  [[nodiscard]] bool steps_advance() const {
    std::map<std::optional<int64_t>, int64_t> epochs;
    return std::ranges::all_of(run_.members, [&](const Member& member) {
      const std::optional<int64_t>& epoch = member.name.epoch;
      return !epoch || epochs.emplace(known_step(member), *epoch).first->second == *epoch;
    });
  }

  void order() {
    by_step_ = all_have(known_step) && steps_advance();
    if (!by_step_ && !all_have(known_epoch)) fail_to_order();
    const auto number = by_step_ ? known_step : known_epoch;
    remove_if([&](const Member& member) { return !number(member); },
              "copies whose step is unknown");
    for (Member& member : run_.members) member.step = number(member).value_or(0);
    if (by_step_) align_copies();
    std::ranges::stable_sort(run_.members, {}, [&](const Member& member) {
      return std::tuple(position(member), is_copy(member));
    });

    const Member* before = nullptr;
    for (const Member& member : run_.members) {
      if (!member.name.epoch) continue;
      if (before != nullptr && before->name.epoch > member.name.epoch) {
        fail(
            ErrorKind::selection,
            "there are two interleaved series in {}: {} is at step {}, but the earlier epoch {} is "
            "at step {}\n  Was training restarted here? Choose with --pattern, or list the "
            "checkpoints",
            run_.label, quote(base_name(before->path)), before->step, quote(base_name(member.path)),
            member.step);
      }
      before = &member;
    }
  }

  // A series may number its names by something other than the step that is stored inside, which is
  // all that a copy has. Then a copy can be placed only through the checkpoint that it repeats.
  void align_copies() {
    std::map<std::optional<int64_t>, int64_t> numbers;
    for (const Member& member : run_.members) {
      if (!is_copy(member) && member.facts.step) numbers.emplace(member.facts.step, member.step);
    }
    if (std::ranges::all_of(numbers, [](const auto& pair) { return pair.first == pair.second; }))
      return;
    remove_if(
        [&](const Member& member) {
          return is_copy(member) && !numbers.contains(member.facts.step);
        },
        "copies whose step is unknown");
    for (Member& member : run_.members) {
      if (is_copy(member)) member.step = numbers.at(member.facts.step);
    }
  }

  [[noreturn]] void fail_to_order() const {
    for (const Member& member : run_.members) {
      if (member.problem && !is_copy(member)) throw Error(*member.problem);
    }
    const auto stepless = std::ranges::find_if(run_.members, std::not_fn(known_step));
    fail(
        ErrorKind::selection,
        "the checkpoints in {} cannot be put in order, as the step of {} is not known. Say where "
        "it "
        "is in the names with --pattern, or list the checkpoints",
        run_.label,
        quote(base_name((stepless == run_.members.end() ? run_.members.front() : *stepless).path)));
  }

  [[nodiscard]] std::pair<int64_t, int64_t> position(const Member& member) const {
    return {member.step, by_step_ ? 0 : member.name.step.value_or(member.name.offset)};
  }

  // The numbered file stands for its copies, unless it alone is unreadable.
  void merge_repeats() {
    std::vector<Member> merged;
    for (Member& member : run_.members) {
      // With no steps to go by, a copy from the middle of an epoch could be any of that epoch's.
      const bool repeats =
          !merged.empty() && (position(merged.back()) == position(member) ||
                              (is_copy(member) && merged.back().step == member.step));
      if (!repeats) {
        merged.push_back(std::move(member));
        continue;
      }
      if (merged.back().problem && !member.problem) std::swap(merged.back(), member);
      merged.back().facts.metrics.merge(member.facts.metrics);
      pass_over("copies of a step that is counted once", base_name(member.path));
    }
    run_.members = std::move(merged);
  }

  template <typename Predicate>
  std::vector<Member> remove_if(const Predicate& unwanted, const std::string& reason) {
    std::vector<Member> kept;
    std::vector<Member> removed;
    for (Member& member : run_.members)
      (unwanted(member) ? removed : kept).push_back(std::move(member));
    for (const Member& member : removed) pass_over(reason, base_name(member.path));
    run_.members = std::move(kept);
    return removed;
  }

  void pass_over(const std::string& reason, std::string name) {
    passed_over_[reason].push_back(std::move(name));
  }

  const FactsReader& read_;
  std::optional<Pattern> pattern_;
  Run run_;
  bool by_step_ = true;
  std::map<std::string, std::vector<std::string>> passed_over_;
};

}  // namespace

Run scan_run(const std::vector<fs::path>& inputs, const std::string& pattern,
             const FactsReader& read) {
  return Scanner(pattern, read).scan(inputs);
}

}  // namespace ckavg
