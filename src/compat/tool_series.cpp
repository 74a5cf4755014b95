#include "compat/tool_series.h"

#include <algorithm>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "formats/tensorflow/state_file.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

struct Numbering {
  std::string_view flag;
  std::string_view shown;
  const char* pattern;
};

constexpr Numbering kEpochs = {"--num-epoch-checkpoints", "checkpoint<epoch>.pt",
                               R"(checkpoint(\d+)\.pt)"};
constexpr Numbering kUpdates = {"--num-update-checkpoints", "checkpoint_<epoch>_<update>.pt",
                                R"(checkpoint_\d+_(\d+)\.pt)"};

std::vector<Member> find_numbered(const fs::path& folder, const Numbering& numbering) {
  const Pattern pattern(numbering.pattern);
  std::vector<Member> members;
  for (const std::string& name : list_folder(folder)) {
    const auto groups = pattern.match(name);
    if (const auto number = groups ? parse_integer(groups->front()) : std::nullopt) {
      members.push_back({.path = folder / name, .text = name, .step = number});
    }
  }
  std::ranges::stable_sort(members, {}, &Member::step);
  return members;
}

Run scan_numbered(const std::vector<fs::path>& inputs, const Selection& selection, bool by_epoch) {
  const Numbering& wanted = by_epoch ? kEpochs : kUpdates;
  const Numbering& other = by_epoch ? kUpdates : kEpochs;
  if (inputs.size() != 1 || is_file(inputs.front())) {
    fail(ErrorKind::usage, "{} needs one input, the folder of the checkpoints", wanted.flag);
  }
  const fs::path& folder = inputs.front();
  Run run{.label = quote(folder.native()), .members = find_numbered(folder, wanted)};
  const int64_t found = std::ranges::count_if(run.members, [&](const Member& member) {
    return !selection.until || member.step <= selection.until;
  });
  if (found > 0 && (found >= selection.last || selection.allow_fewer)) return run;

  const size_t others = find_numbered(folder, other).size();
  fail(ErrorKind::selection, "{} asks for {}, but {} has {} named {}{}{}", wanted.flag,
       selection.last.value_or(1), run.label, found, wanted.shown,
       selection.until ? fmt::format(" up to {}", *selection.until) : "",
       others == 0 ? ""
                   : fmt::format("\n  It has {} named {}, which {} selects", others, other.shown,
                                 other.flag));
}

// The score is what follows the last underscore, as in checkpoint.best_bleu_27.310.pt.
Member scored_member(const fs::path& path) {
  static const Pattern scored(R"((?:.*?best_)?(.*)_([^_]+)\.pt)");
  const auto groups = scored.match(base_name(path));
  const std::optional<double> score = groups ? parse_number((*groups)[1]) : std::nullopt;
  if (!groups || !score) {
    fail(ErrorKind::selection,
         "--num-best-checkpoints needs names that end in a score, such as "
         "checkpoint.best_bleu_27.3.pt, and {} does not",
         quote(path.native()));
  }
  const Facts stored = read_facts(path, read_metadata(path));
  const bool names_metric = contains(base_name(path), "best_") || stored.monitored.empty();
  Member member{.path = path, .text = base_name(path), .step = stored.step.value_or(0)};
  member.facts.monitor(names_metric ? (*groups)[0] : *stored.monitored.begin(), score);
  member.facts.directions = stored.directions;
  return member;
}

Run scan_scored(const std::vector<fs::path>& inputs) {
  Run run{.label = "the inputs"};
  if (inputs.size() == 1 && is_folder(inputs.front())) {
    run.label = quote(inputs.front().native());
    for (const std::string& name : list_folder(inputs.front())) {
      if (name.starts_with("checkpoint.best_") && name.ends_with(".pt")) {
        run.members.push_back(scored_member(inputs.front() / name));
      }
    }
    if (run.members.empty()) {
      fail(ErrorKind::selection,
           "{} has no files named checkpoint.best_<metric>_<score>.pt. Use --best N to go by the "
           "scores inside its checkpoints",
           run.label);
    }
  } else {
    for (const fs::path& path : inputs) run.members.push_back(scored_member(path));
  }
  std::ranges::stable_sort(run.members, {}, &Member::step);
  return run;
}

// fairseq's script takes as many of the best as exist, so a shortfall is only a warning.
Choice choose_scored(const std::vector<fs::path>& inputs, Selection selection,
                     CheckpointCache& cache) {
  const bool expected = std::exchange(selection.allow_fewer, true);
  Choice choice = choose_from(scan_scored(inputs), selection, cache);
  if (!expected && std::ssize(choice.inputs) < selection.best) {
    choice.diagnostics.add(Code::too_few, "--num-best-checkpoints asks for {}, and gets only {}",
                           *selection.best, choice.inputs.size());
  }
  return choice;
}

// Scans `folder`, and keeps the checkpoints that TensorFlow's state file lists. A list of one is
// ignored, because Checkpoint.save lists only its latest save.
Run scan_listed(const fs::path& folder, CheckpointCache& cache) {
  if (!is_folder(folder)) fail(ErrorKind::io, "{} is not a folder", quote(folder.native()));
  Run run = scan_run({folder}, {}, cache);
  const std::vector<std::string> listed = tensorflow::read_state(folder).all;
  const auto is_unlisted = [&](const Member& member) {
    return std::ranges::count(listed, base_name(member.path)) == 0;
  };
  if (listed.size() > 1 && !std::ranges::all_of(run.members, is_unlisted)) {
    std::erase_if(run.members, is_unlisted);
  }
  return run;
}

}  // namespace

Choice choose_in_series(const std::vector<fs::path>& inputs, const Selection& selection,
                        Series series) {
  if (inputs.empty()) fail(ErrorKind::usage, "no inputs are named");
  if (selection.per_run)
    fail(ErrorKind::usage,
         "--per-run goes with --last or --best, and not with another tool's flags");
  if (!selection.pattern.empty()) {
    fail(ErrorKind::usage, "--pattern goes with --last or --best, not with another tool's flags");
  }
  CheckpointCache cache;
  if (series == Series::tensorflow_state) {
    return choose_from(scan_listed(inputs.front(), cache), selection, cache);
  }
  const bool by_epoch = series == Series::fairseq_epochs;
  Choice choice = series == Series::fairseq_best
                      ? choose_scored(inputs, selection, cache)
                      : choose_from(scan_numbered(inputs, selection, by_epoch), selection, cache);
  // Have the steps read from the checkpoints, since these numbers may be epochs or placeholders.
  for (Choice::Input& input : choice.inputs) input.step.reset();
  return choice;
}

}  // namespace ckavg
