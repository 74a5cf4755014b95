#include "select/walk.h"

#include <map>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "formats/side_files.h"
#include "frameworks/conventions.h"
#include "select/name_fields.h"
#include "select/peers.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

std::string without_digits(std::string text) {
  std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
  return text;
}

// What each numbered folder of a group is expected to hold, learned from a few of them. Paths are
// compared by `shape_of_path`, which ignores numbers, since a file's name may repeat its folder's
// number.
struct FolderContents {
  std::set<std::string> with_weights;
  std::set<std::string> without_weights;
  std::set<std::string> ways_down;  // The subfolders that lead to weights.
  std::string example;              // One path to weights.
  // The number of weight files in each surveyed folder.
  std::map<fs::path, int> files_of_weights;
  bool is_whole = false;  // The folder is one checkpoint, with several files of weights.
};

std::string shape_of_path(const fs::path& relative) {
  std::string shape;
  for (const fs::path& part : relative) shape += split_name(part.native()).shape + '/';
  return shape;
}

class RunWalker {
 public:
  explicit RunWalker(CheckpointCache& cache) : cache_(cache) {}

  WalkResult walk(const fs::path& folder, int depth) {
    WalkResult own = list_entries(folder);
    reclassify_false_averages(own.members);
    unwrap_folders(own);
    const std::vector<std::string> subfolders = unnumbered_subfolders(own);
    if (subfolders.empty() || depth == kDeepest || has_series(own)) return own;

    const bool has_own = holds_checkpoints(own);
    std::vector<WalkResult> below = walk_each(folder, subfolders, depth, true);
    if (below.empty() && !has_own) below = walk_each(folder, subfolders, depth, false);
    if (below.empty() || (has_own && (below.size() > 1 || !has_series(below.front())))) return own;
    if (below.size() > 1) return merge(folder, std::move(below));
    // A final or a best model may lie beside the folder of checkpoints.
    WalkResult& inner = below.front();
    for (Member& member : own.members) {
      if (!has_own || !is_trained_checkpoint(member)) continue;
      member.text = member.path.lexically_relative(inner.folder);
      inner.members.push_back(std::move(member));
    }
    return std::move(inner);
  }

 private:
  static constexpr int kDeepest = 4;

  bool may_list() { return folders_left_-- > 0; }

  std::vector<std::string> unnumbered_subfolders(const WalkResult& own) const {
    std::vector<std::string> names;
    for (const Member& member : own.members) {
      if (member.name.kind != Name::Kind::ordinary && !contains(member.text, "/") &&
          (!member.is_numbered() || own.members.size() < 50) && is_folder(member.path)) {
        names.push_back(member.text);
      }
    }
    return names;
  }

  // Walks the subfolders in `names`, and returns the results that hold checkpoints. `are_usual`
  // selects either the subfolders with a name such as "checkpoints", or all the others.
  std::vector<WalkResult> walk_each(const fs::path& folder, const std::vector<std::string>& names,
                                    int depth, bool are_usual) {
    std::vector<WalkResult> found;
    for (const std::string& name : names) {
      if (is_checkpoints_folder(name) != are_usual || !may_list()) continue;
      if (!are_usual && is_own_output(folder / name)) continue;
      WalkResult inner = walk(folder / name, depth + 1);
      if (holds_checkpoints(inner) || (are_usual && has_series(inner)))
        found.push_back(std::move(inner));
    }
    return found;
  }

  // Combines several subfolders into one run, since each restart of a training may save into a new
  // folder. Throws if the folders' names differ in more than digits, as they are then different
  // runs.
  static WalkResult merge(const fs::path& folder, std::vector<WalkResult> below) {
    std::vector<std::string> names;
    std::set<std::string> shapes;
    for (const WalkResult& inner : below) {
      names.push_back(inner.folder);
      shapes.insert(without_digits(inner.folder));
    }
    if (shapes.size() > 1) {
      fail(ErrorKind::selection,
           "there are checkpoints in {} folders below {}: {}\n  Name one of them", below.size(),
           quote(folder.native()), quote_some(names, 5));
    }
    WalkResult all{.folder = folder};
    for (WalkResult& inner : below) {
      std::ranges::move(inner.members, std::back_inserter(all.members));
      std::ranges::move(inner.incomplete_folders, std::back_inserter(all.incomplete_folders));
    }
    std::erase_if(all.members, [](const Member& m) { return m.name.kind == Name::Kind::ordinary; });
    for (Member& member : all.members) member.text = member.path.lexically_relative(folder);
    assign_names(all.members, {});
    return all;
  }

  bool is_trained_checkpoint(Member member) {
    if (member.name.kind > Name::Kind::unnumbered ||
        (!member.is_tree() && !looks_like_checkpoint(member.path)))
      return false;
    cache_.open(member);
    if (member.problem) return is_checkpoint_suffix(member.name.suffix) || is_folder(member.path);
    // Plain arrays with no number in their name are more often data than weights.
    const bool is_data = is_data_suffix(member.name.suffix) && !member.is_numbered();
    return !member.facts.is_average && !is_data && cache_.holds_weights(member);
  }

  bool holds_checkpoints(WalkResult& walked) {
    constexpr size_t kMostGroups = 200;
    return std::ranges::any_of(
        group_by_scheme(walked.members) | std::views::take(kMostGroups),
        [&](const SchemeGroup& group) {
          return any_of_sample(group, [&](const Member* m) { return is_trained_checkpoint(*m); });
        });
  }

  static bool has_series(WalkResult& walked) {
    return std::ranges::any_of(group_by_scheme(walked.members), [](const SchemeGroup& group) {
      return group.front()->is_numbered() &&
             (are_checkpoints(group) || find_unsupported(group.back()->path));
    });
  }

  void survey(const fs::path& root, const fs::path& relative, FolderContents& plan) {
    constexpr size_t kMostEntries = 100;
    const fs::path folder = relative.empty() ? root : root / relative;
    std::map<std::string, int> seen;
    for (const std::string& name : list_checkpoint_names(folder)) {
      const std::string shape = shape_of_path(relative / name);
      // Two files may have one shape, as "q1.pt" and "q2.pt" do.
      if (is_ordinary_file(name) || seen.size() == kMostEntries || ++seen[shape] > 2) continue;
      const Member inner{.path = folder / name, .text = name};
      if (looks_like_checkpoint(inner.path)) {
        const bool has_weights = !is_optimizer_file(name) && cache_.holds_weights(inner);
        if (!has_weights && !cache_.damage_of(inner)) plan.without_weights.insert(shape);
        if (!has_weights) continue;
        plan.with_weights.insert(shape);
        plan.example = relative / name;
        ++plan.files_of_weights[root];
        for (fs::path way = relative; !way.empty(); way = way.parent_path())
          plan.ways_down.insert(shape_of_path(way));
      } else if (is_folder(inner.path) && std::distance(relative.begin(), relative.end()) < 2 &&
                 may_list()) {
        survey(root, relative / name, plan);
      }
    }
  }

  FolderContents survey_group(const SchemeGroup& group) {
    FolderContents plan;
    // The newest folder may be half written, so survey a second folder too.
    int sound = 0;
    any_of_sample(group, [&](const Member* member) {
      if (is_folder(member->path)) survey(member->path, "", plan);
      return !plan.with_weights.empty() && ++sound == 2;
    });
    return plan;
  }

  // Appends the checkpoints inside `folder` to `found`. A metric with a slash in its name can
  // create such folders by accident: "epoch=3-val/loss=0.2.ckpt".
  static void collect(const Member& folder, const fs::path& relative, const FolderContents& plan,
                      std::vector<Member>& found) {
    const fs::path place = relative.empty() ? folder.path : folder.path / relative;
    for (const std::string& name : list_checkpoint_names(place)) {
      const std::string shape = shape_of_path(relative / name);
      if (is_ordinary_file(name) || plan.without_weights.contains(shape)) continue;
      if (plan.ways_down.contains(shape) && is_folder(place / name)) {
        collect(folder, relative / name, plan, found);
      } else if (plan.with_weights.contains(shape) ||
                 is_checkpoint_suffix(split_name(name).suffix)) {
        found.push_back({.path = place / name, .text = fs::path(folder.text) / relative / name});
      }
    }
  }

  // Replaces each numbered folder in `walked.members` with the checkpoints inside it. A folder with
  // several files of weights, such as an actor's and a critic's, stays as one checkpoint.
  void unwrap_folders(WalkResult& walked) {
    std::vector<Member> unwrapped;
    FolderContents usual;
    for (const SchemeGroup& group : group_by_scheme(walked.members)) {
      const Member& newest = *group.front();
      const bool is_named_as_one = newest.is_numbered() || contains(newest.text, "=") ||
                                   split_name(newest.text).has_marker_word;
      if (!is_named_as_one || !is_folder(newest.path) || are_checkpoints(group) ||
          find_unsupported(group.back()->path)) {
        continue;
      }
      FolderContents plan = survey_group(group);
      const auto is_tree = [](const Member* member) { return is_checkpoint_tree(member->path); };
      const auto has_several = [](const auto& folder) { return folder.second > 1; };
      plan.is_whole =
          std::ranges::any_of(plan.files_of_weights, has_several) && any_of_sample(group, is_tree);
      // A folder such as "final" may have damaged weights, or only some of the files, so fall back
      // on what the numbered folders hold.
      if (usual.example.empty() && newest.is_numbered()) usual = plan;
      if (!newest.is_numbered() && !usual.example.empty() &&
          (plan.example.empty() || usual.is_whole)) {
        plan = usual;
      }
      const bool is_whole = plan.is_whole;
      for (Member* member : group) {
        if (is_whole) member->tree = member->path;
        if (is_whole || !is_folder(member->path)) continue;
        const size_t before = unwrapped.size();
        collect(*member, "", plan, unwrapped);
        if (unwrapped.size() == before + 1 &&
            !contains(unwrapped.back().path.filename().native(), "="))
          unwrapped.back().tree = member->path;
        if (unwrapped.size() == before && plan.example.empty()) continue;
        if (unwrapped.size() == before) {
          walked.incomplete_folders.push_back(*member);
          walked.incomplete_folders.back().text += '/' + plan.example;
          walked.incomplete_folders.back().problem = Error(
              ErrorKind::corrupt, fmt::format("{} lacks {}, which the folders beside it have",
                                              quote(member->path.native()), quote(plan.example)));
        }
        member->name.kind = Name::Kind::ordinary;
      }
    }
    if (unwrapped.empty()) return;
    std::erase_if(walked.members,
                  [](const Member& m) { return m.name.kind == Name::Kind::ordinary; });
    std::ranges::move(unwrapped, std::back_inserter(walked.members));
    assign_names(walked.members, {});
    reclassify_false_averages(walked.members);
  }

  CheckpointCache& cache_;
  int64_t folders_left_ = 300;
};

}  // namespace

WalkResult list_entries(const fs::path& folder) {
  WalkResult walked{.folder = folder};
  for (const std::string& text : list_checkpoint_names(folder))
    walked.members.push_back({.path = folder / text, .text = text});
  assign_names(walked.members, {});
  return walked;
}

WalkResult walk_run(const fs::path& folder, CheckpointCache& cache) {
  return RunWalker(cache).walk(folder, 0);
}

}  // namespace ckavg
