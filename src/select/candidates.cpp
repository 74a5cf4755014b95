#include "select/candidates.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "select/listed.h"
#include "select/name_fields.h"
#include "select/names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Kind = Name::Kind;
using Members = std::vector<Member>;
using Peers = std::vector<Member*>;

std::vector<std::string> texts_of(const Members& members) {
  std::vector<std::string> texts;
  for (const Member& member : members) texts.push_back(member.text);
  return texts;
}

void assign_names(Members& members, const Profile& profile) {
  const std::vector<std::string> texts = texts_of(members);
  std::vector<Name> names = read_names(texts);
  apply_rules(profile, texts, names);
  for (size_t i = 0; i < members.size(); ++i) members[i].name = std::move(names[i]);
}

// Those that are named alike, newest first. The largest group comes first.
std::vector<Peers> group_by_scheme(Members& members) {
  std::map<std::string, Peers> by_scheme;
  for (Member& member : members) {
    if (member.name.kind == Kind::ordinary) continue;
    by_scheme[member.is_numbered() ? member.name.scheme : '/' + member.text].push_back(&member);
  }
  std::vector<Peers> groups;
  for (auto& [scheme, group] : by_scheme) {
    std::ranges::stable_sort(group, std::greater(),
                             [](const Member* m) -> const auto& { return m->name.order; });
    groups.push_back(std::move(group));
  }
  std::ranges::stable_sort(groups, std::greater(), [](const Peers& group) {
    return std::pair(group.front()->is_numbered(), group.size());
  });
  return groups;
}

// The newest few and the oldest stand for the group, since the newest may be half written.
template <typename Test>
bool any_of_a_few(const Peers& group, const Test& test) {
  return std::ranges::any_of(group | std::views::take(3), test) ||
         (group.size() > 3 && test(group.back()));
}

bool are_checkpoints(const Peers& group) {
  return any_of_a_few(group,
                      [](const Member* member) { return looks_like_checkpoint(member->path); });
}

// What users call the run may have its checkpoints a level or more below it.
fs::path descend(const fs::path& folder) {
  const std::vector<std::string> names = list_checkpoint_names(folder);
  std::vector<fs::path> below;
  for (const std::string& name : names) {
    if (is_checkpoints_folder(name) && is_folder(folder / name)) below.push_back(folder / name);
  }
  if (below.size() != 1) return folder;
  const auto is_own_checkpoint = [&](const std::string& name) {
    return !is_ordinary_file(name) && folder / name != below.front() &&
           looks_like_checkpoint(folder / name);
  };
  return std::ranges::any_of(names, is_own_checkpoint) ? folder : descend(below.front());
}

// A folder may only wrap a checkpoint's file: "step_100/model.pt". A metric with a slash in its
// name makes such folders by accident: "epoch=3-val/loss=0.2.ckpt".
bool wraps_checkpoints(const Member& member) {
  if (!is_folder(member.path)) return false;
  const bool is_named_as_one = member.is_numbered() || split_name(member.text).is_singled_out;
  return std::ranges::any_of(list_folder(member.path), [&](const std::string& child) {
    const bool goes_on_with_score = child.find('=') < child.find_first_of("-.");
    if (goes_on_with_score && is_folder(member.path / child)) return contains(member.text, "=");
    return (goes_on_with_score || is_named_as_one) &&
           is_checkpoint_suffix(split_name(child).suffix);
  });
}

// The trainer's own folder may be one level down, as in "checkpoint-500/global_step500".
std::optional<Error> find_unsupported(const fs::path& path) {
  if (!is_file(path) && !is_folder(path)) return std::nullopt;
  std::optional<Error> refusal = unsupported_layout(path);
  if (refusal || !is_folder(path)) return refusal;
  for (const std::string& child : list_folder(path)) {
    if (!refusal && is_folder(path / child)) refusal = unsupported_layout(path / child);
  }
  return refusal;
}

class Finder {
 public:
  explicit Finder(Examiner& examiner) : examiner_(examiner) {}

  Run in_folder(const fs::path& folder, const std::string& pattern) && {
    run_.label = quote(folder.native());
    run_.folder = folder;
    for (const std::string& text : list_checkpoint_names(folder)) {
      run_.members.push_back({.path = folder / text, .text = text});
    }
    assign_names(run_.members, {});
    for (int depth = 0; pattern.empty() && depth < 3 && unwrap_folders(); ++depth) {
      assign_names(run_.members, {});
    }
    sort_out(pattern);
    pass_over_what_is_after_the_latest();
    return std::move(run_);
  }

  // Some repositories keep each checkpoint on a branch of its own. Empty if no branch names a step:
  // "fp16" and "v2" have numbers too, but are no run.
  std::optional<Run> on_branches(const fs::path& repository, const std::string& pattern) && {
    run_.label = quote(repository.native());
    run_.folder = repository;
    Members branches;
    for (const auto& [name, location] : revisions_of(repository)) {
      branches.push_back({.path = location, .text = name});
    }
    assign_names(branches, {});
    const Pattern own_scheme(pattern);
    for (Member& branch : branches) {
      if (pattern.empty() ? branch.name.step || branch.name.epoch
                          : own_scheme.match(branch.text).has_value()) {
        run_.members.push_back(std::move(branch));
      } else {
        run_.pass_over(branch, "branches that name no step");
      }
    }
    if (run_.members.empty()) return std::nullopt;
    assign_names(run_.members, {});
    sort_out(pattern);
    return std::move(run_);
  }

  Run among(const std::vector<fs::path>& paths, const std::string& pattern) && {
    run_.label = "the inputs";
    run_.members = name_listed(paths);
    sort_out(pattern);
    return std::move(run_);
  }

 private:
  // Puts the files of folders that wrap checkpoints in the place of those folders.
  bool unwrap_folders() {
    Members unwrapped;
    for (const Peers& group : group_by_scheme(run_.members)) {
      if (!is_folder(group.front()->path) || are_checkpoints(group) ||
          find_unsupported(group.back()->path) ||
          !any_of_a_few(group, [](const Member* member) { return wraps_checkpoints(*member); })) {
        continue;
      }
      for (Member* member : group) {
        if (!is_folder(member->path)) continue;
        for (const std::string& child : list_checkpoint_names(member->path)) {
          if (!is_checkpoint_suffix(split_name(child).suffix) && !contains(child, "=")) continue;
          unwrapped.push_back({.path = member->path / child, .text = member->text + '/' + child});
          member->name.kind = Kind::ordinary;
        }
      }
    }
    if (unwrapped.empty()) return false;
    std::erase_if(run_.members,
                  [](const Member& member) { return member.name.kind == Kind::ordinary; });
    std::ranges::move(unwrapped, std::back_inserter(run_.members));
    return true;
  }

  // From the largest groups, since a stray may be another framework's.
  void recognise_framework() {
    size_t tried = 0;
    for (const Peers& group : group_by_scheme(run_.members)) {
      if (group.front()->name.kind > Kind::unnumbered || !are_checkpoints(group)) continue;
      for (const Member* member : group | std::views::take(2)) {
        Member opened = *member;
        examiner_.open(opened);
        if (opened.problem || !opened.facts.profile->is_known()) continue;
        run_.profile = opened.facts.profile;
        return;
      }
      // A lone file is not asked once a series has given no answer.
      if (group.size() > 1 || ++tried == 3) return;
    }
  }

  void apply_pattern(const Pattern& pattern) {
    for (Member& member : run_.members) {
      const std::optional<Pattern::Groups> groups = pattern.match(base_name(member.text));
      if (!groups) {
        if (member.name.kind != Kind::ordinary)
          run_.pass_over(member, "what --pattern does not match");
        member.name.kind = Kind::ordinary;
        continue;
      }
      const std::optional<int64_t> step = parse_integer(groups->front());
      if (!step) {
        fail(ErrorKind::selection,
             "--pattern's group takes {} from {}, which is not a whole number",
             quote(groups->front()), quote(member.text));
      }
      member.name = {.kind = Kind::numbered,
                     .order = {static_cast<double>(*step)},
                     .step = step,
                     .metrics = member.name.metrics};
    }
  }

  void sort_out(const std::string& pattern) {
    if (!pattern.empty()) apply_pattern(Pattern(pattern));
    recognise_framework();
    if (pattern.empty()) assign_names(run_.members, *run_.profile);

    Members kept;
    Members strays;
    std::optional<Error> refusal;
    for (const Peers& group : group_by_scheme(run_.members)) {
      const Name name = group.front()->name;
      // An empty file with a checkpoint's name is one whose save was cut short, not a stray.
      const bool counts = !pattern.empty() || name.kind == Kind::temporary ||
                          are_checkpoints(group) ||
                          (is_checkpoint_suffix(name.suffix) && is_file(group.front()->path));
      if (!counts && run_.folder.empty())
        open_checkpoint(group.front()->path);  // It says what is wrong.
      if (!counts && !refusal) refusal = find_unsupported(group.back()->path);
      if (refusal && name.kind == Kind::numbered && kept.empty() && !counts) throw Error(*refusal);
      for (Member* member : group) {
        if (name.kind == Kind::temporary) {
          run_.pass_over(*member, "saves that are not finished");
        } else if (counts && name.kind == Kind::average) {
          run_.pass_over(*member, "earlier averages");
        } else {
          (counts ? kept : strays).push_back(std::move(*member));
        }
      }
    }
    if (kept.empty() && refusal) throw Error(*refusal);
    // A config or a log could not be taken for a checkpoint, unless there are none.
    for (const Member& stray : strays) {
      if (stray.is_numbered() || kept.empty()) run_.pass_over(stray, "what is not a checkpoint");
    }
    if (examiner_.is_ready) {
      std::erase_if(
          kept, [&](const Member& member) { return !examiner_.is_ready(member, *run_.profile); });
    }
    run_.members = std::move(kept);
  }

  // Where the trainer records its latest save, a later one is unfinished or from before a restart.
  void pass_over_what_is_after_the_latest() {
    if (run_.profile->read_latest == nullptr) return;
    const auto found =
        std::ranges::find(run_.members, run_.profile->read_latest(run_.folder), &Member::text);
    if (found == run_.members.end()) return;
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): erasing moves the original.
    const Member latest = *found;
    std::vector<std::string> later;
    std::erase_if(run_.members, [&](const Member& member) {
      const bool is_later =
          member.name.scheme == latest.name.scheme && compare_progress(member, latest) > 0;
      if (is_later) later.push_back(member.text);
      return is_later;
    });
    if (later.empty()) return;
    run_.diagnostics.add(
        Code::two_trainings,
        "the run records {} as its latest, so these are unfinished or from before a "
        "restart, and are passed over: {}",
        quote(latest.text), quote_some(later, 5));
  }

  Examiner& examiner_;
  Run run_;
};

// Whether a folder that was given as a run is one checkpoint, such as "step-100", whose files are
// its shards. Choosing among those files would give a piece of a model.
bool is_one_checkpoint(const fs::path& folder) {
  if (read_names({base_name(folder)}).front().kind != Kind::numbered ||
      !looks_like_checkpoint(folder))
    return false;
  try {
    const CheckpointPtr opened = open_checkpoint(folder, Scope::weights, Opening::lazy);
    return opened->inner_checkpoints.empty() && opened->files.size() > 1 &&
           step_of(folder, read_facts(folder, opened->metadata));
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return false;
  }
}

}  // namespace

Run find_candidates(const std::vector<fs::path>& inputs, const std::string& pattern,
                    Examiner& examiner) {
  if (inputs.size() == 1) {
    std::optional<Run> run = Finder(examiner).on_branches(without_secrets(inputs.front()), pattern);
    if (run) return std::move(*run);
  }
  std::vector<fs::path> paths;
  std::ranges::transform(inputs, std::back_inserter(paths), as_input);
  // A folder that is being watched is a run, however little it holds so far.
  const bool may_be_one = pattern.empty() && !examiner.is_ready;
  if (paths.size() > 1 || !is_folder(paths.front()) ||
      (may_be_one && is_one_checkpoint(paths.front()))) {
    return Finder(examiner).among(paths, pattern);
  }
  return Finder(examiner).in_folder(pattern.empty() ? descend(paths.front()) : paths.front(),
                                    pattern);
}

std::vector<Member> name_listed(const std::vector<fs::path>& paths) {
  Members members;
  Members folders;
  for (const fs::path& path : paths) {
    const fs::path whole = absolute_normal(path);
    members.push_back({.path = path, .text = checkpoint_name(path), .folder = whole.parent_path()});
    folders.push_back({.text = whole.parent_path().filename()});
  }
  assign_names(members, {});
  assign_names(folders, {});

  // In "step_100/model.pt" and "step_200/model.pt" the folder is part of the checkpoint's name.
  const bool files_are_numbered = std::ranges::any_of(members, &Member::is_numbered);
  const auto names_a_step = [&](const Member& folder) {
    const bool is_labelled = folder.name.step || folder.name.epoch;
    return folder.text != folders.front().text && folder.is_numbered() &&
           (is_labelled || !files_are_numbered);
  };
  if (std::ranges::none_of(folders, names_a_step)) return members;
  for (size_t i = 0; i < members.size(); ++i) {
    if (!folders[i].is_numbered()) continue;
    members[i].text = folders[i].text + '/' + members[i].text;
    members[i].folder = fs::path(members[i].folder).parent_path();
  }
  assign_names(members, {});
  return members;
}

}  // namespace ckavg
