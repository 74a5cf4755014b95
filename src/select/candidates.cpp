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
#include "select/peers.h"
#include "select/walk.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Kind = Name::Kind;
using Members = std::vector<Member>;

// A pattern may describe a checkpoint's own name, its path within the run, or its numbered folder.
std::optional<Pattern::Groups> match_member(const Pattern& pattern, const Member& member) {
  for (const std::string& text :
       {base_name(member.text), member.text, member.text.substr(0, member.text.find('/'))}) {
    if (std::optional<Pattern::Groups> groups = pattern.match(text)) return groups;
  }
  return std::nullopt;
}

// Removes the paths that reach a listed checkpoint through a linked folder such as "last", since a
// shell's glob matches both the direct and the linked path. A link beside its target is left for
// run_order.cpp, which counts copies once.
std::vector<fs::path> without_linked_duplicates(const std::vector<fs::path>& paths) {
  std::set<fs::path> direct;
  for (const fs::path& path : paths) direct.insert(absolute_normal(path));
  std::vector<fs::path> kept;
  std::ranges::copy_if(paths, std::back_inserter(kept), [&](const fs::path& path) {
    const fs::path folder = absolute_normal(path).parent_path();
    if (!status_of(folder).is_link) return true;
    const fs::path target = folder.parent_path() / resolved(folder).filename() / base_name(path);
    return target == absolute_normal(path) || !direct.contains(target) || !same_file(target, path);
  });
  return kept;
}

// Builds a run's candidates from a folder, from a repository's branches, or from a list of paths.
class CandidateFinder {
 public:
  explicit CandidateFinder(CheckpointCache& cache) : cache_(cache) {}

  Run in_folder(const fs::path& folder, const std::string& pattern) && {
    WalkResult walked = pattern.empty() ? WalkResult() : list_entries(folder);
    const Pattern own_scheme(pattern);
    const auto is_match = [&](const Member& member) {
      return own_scheme.match(member.text).has_value();
    };
    if (std::ranges::none_of(walked.members, is_match)) walked = walk_run(folder, cache_);
    run_.label = quote(walked.folder.native());
    run_.folder = walked.folder;
    run_.root = folder;
    run_.members = std::move(walked.members);
    // `is_ready` is set while the run is watched. An incomplete folder may then still be waiting
    // for its checkpoint file, so it is not reported.
    if (!cache_.is_ready && pattern.empty()) run_.outsiders = std::move(walked.incomplete_folders);
    assign_names(run_.members, {});
    name_like_members(run_.outsiders);
    filter_candidates(pattern);
    pass_over_what_is_after_the_latest();
    return std::move(run_);
  }

  // Treats a repository's branches as the run, since some repositories keep each checkpoint on its
  // own branch. Returns nullopt if no branch names a step or an epoch: "fp16" and "v2" contain
  // numbers too, but are not a run.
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
    filter_candidates(pattern);
    return std::move(run_);
  }

  Run among(const std::vector<fs::path>& paths, const std::string& pattern) && {
    run_.label = "the inputs";
    run_.members = name_listed(without_linked_duplicates(paths));
    filter_candidates(pattern);
    return std::move(run_);
  }

 private:
  // Parses the names of `others` together with the members' names, so that the two can be compared.
  void name_like_members(Members& others) const {
    if (others.empty()) return;
    Members all = others;
    all.insert(all.end(), run_.members.begin(), run_.members.end());
    assign_names(all, {});
    for (size_t i = 0; i < others.size(); ++i) others[i].name = all[i].name;
  }

  // Returns whether a file that was not recognised, such as an empty file, is a checkpoint whose
  // save was cut short. It is if it has a checkpoint's suffix, or has both the extension of the
  // `kept` checkpoints and a word such as "best" or "last".
  [[nodiscard]] static bool is_cut_short(const Member& member, const Members& kept) {
    if (is_checkpoint_suffix(member.name.suffix)) return is_file(member.path);
    return !kept.empty() && member.path.has_extension() &&
           member.path.extension() == kept.front().path.extension() &&
           split_name(member.text).has_marker_word && is_file(member.path);
  }

  // Sets the run's profile. Tries the largest groups first, since a stray file may come from
  // another framework.
  void recognise_framework() {
    size_t tried = 0;
    for (const SchemeGroup& group : group_by_scheme(run_.members)) {
      if (group.front()->name.kind > Kind::unnumbered || !are_checkpoints(group)) continue;
      for (const Member* member : group | std::views::take(2)) {
        Member opened = *member;
        cache_.open(opened);
        if (opened.problem || !opened.facts.profile->is_known()) continue;
        run_.profile = opened.facts.profile;
        return;
      }
      // If a whole series is of no known framework, a lone file must not decide for the run.
      if (group.size() > 1 || ++tried == 3) return;
    }
  }

  void apply_pattern(const Pattern& pattern) {
    for (Member& member : run_.members) {
      const std::optional<Pattern::Groups> groups = match_member(pattern, member);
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

  // Recognises the framework, and removes the members that are not checkpoints, are unfinished, or
  // are earlier averages.
  void filter_candidates(const std::string& pattern) {
    if (!pattern.empty()) apply_pattern(Pattern(pattern));
    recognise_framework();
    if (pattern.empty()) assign_names(run_.members, *run_.profile);
    if (pattern.empty()) reclassify_false_averages(run_.members);

    Members kept;
    Members strays;
    std::optional<Error> refusal;
    for (const SchemeGroup& group : group_by_scheme(run_.members)) {
      const Name name = group.front()->name;
      const bool counts = !pattern.empty() || name.kind == Kind::temporary ||
                          are_checkpoints(group) || is_cut_short(*group.front(), kept) ||
                          // An input that the user listed must open, perhaps as a tree of files.
                          // Otherwise opening throws an error that says why.
                          (run_.folder.empty() && open_checkpoint(group.front()->path));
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
    // Unnumbered files, such as configs and logs, are mentioned only if no checkpoint was found.
    for (const Member& stray : strays) {
      if (stray.is_numbered() || kept.empty()) run_.pass_over(stray, "what is not a checkpoint");
    }
    if (cache_.is_ready) {
      std::erase_if(kept,
                    [&](const Member& member) { return !cache_.is_ready(member, *run_.profile); });
    }
    run_.members = std::move(kept);
  }

  // Removes the checkpoints that are newer than the save which the trainer records as its latest.
  // They are unfinished, or were left from before a restart.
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

  CheckpointCache& cache_;
  Run run_;
};

// Returns whether a folder that was given as a run is really one checkpoint, such as "step-100",
// whose files are shards. Choosing among the shards would yield only part of a model.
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
                    CheckpointCache& cache) {
  if (inputs.size() == 1) {
    std::optional<Run> run =
        CandidateFinder(cache).on_branches(without_secrets(inputs.front()), pattern);
    if (run) return std::move(*run);
  }
  std::vector<fs::path> paths;
  std::ranges::transform(inputs, std::back_inserter(paths), as_input);
  // A watched folder (`is_ready` is set) is always a run, however few files it holds so far.
  const bool may_be_one = pattern.empty() && !cache.is_ready;
  if (paths.size() > 1 || !is_folder(paths.front()) ||
      (may_be_one && is_one_checkpoint(paths.front()))) {
    return CandidateFinder(cache).among(paths, pattern);
  }
  return CandidateFinder(cache).in_folder(paths.front(), pattern);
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
