#include "select/logged_scores.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/conventions.h"
#include "frameworks/metric_names.h"
#include "select/joining.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGiveTable =
    "Give the scores with --metrics-from, in a table that has the checkpoints' names";

fs::path folder_above(const fs::path& path) {
  if (path.has_parent_path() && path.has_filename() &&
      !is_one_of(path.filename().native(), {".", ".."}))
    return path.parent_path();
  return path.has_parent_path() || is_one_of(path.native(), {".", ".."})
             ? absolute_normal(path).parent_path()
             : fs::path(".");
}

// Returns the folders to search for the logs of the checkpoints in the folder `home`, nearest
// first. The search leaves the run only for the parent of a `home` with a name such as
// "checkpoints".
std::vector<fs::path> log_search_folders(const fs::path& home, const Run& run, bool is_only_home) {
  std::vector<fs::path> places = {home};
  const auto is_below_root = [&](const fs::path& folder) {
    return !run.root.empty() && is_within(folder, run.root) && !same_file(folder, run.root);
  };
  if (is_below_root(home) || is_checkpoints_folder(base_name(home)))
    places.push_back(folder_above(home));
  if (is_only_home && is_below_root(places.back())) places.push_back(run.root);
  return places;
}

struct Candidate {
  const LogSeries* series;
  JoinedScores joined;
};

class LogJoiner {
 public:
  LogJoiner(const std::string& metric, bool is_named_by_user)
      : metric_(metric), is_named_by_user_(is_named_by_user) {}

  // Returns whether the logs at `place` have a wanted metric.
  bool read(const fs::path& place, std::span<Member* const> members,
            const std::set<fs::path>& skipped) {
    const std::vector<logs::LogFile> files = logs::find_logs(place, skipped);
    const bool takes_any_column = is_named_by_user_ && !is_folder(place);
    const GatheredLogs gathered = gather_logs(
        files, members,
        [&](const std::string& name) {
          return metric_.empty() ? takes_any_column || names_metric(name)
                                 : closeness_of_metric(metric_, name).has_value();
        },
        takes_any_column);
    result.metrics.insert(gathered.metrics.begin(), gathered.metrics.end());
    result.diagnostics.add(gathered.diagnostics);
    std::map<std::string, std::vector<Candidate>> by_metric;
    for (const LogSeries& series : gathered.series)
      by_metric[series.metric].push_back(
          {&series, join_series(series, members, is_named_by_user_)});
    for (auto& [name, candidates] : by_metric) add_metric(name, std::move(candidates));
    return !by_metric.empty();
  }

  ScoresInLogs result;

 private:
  static std::string file_of(const Candidate& candidate) {
    return quote(candidate.series->file->path.native());
  }

  // Records one metric, which a run often logs in several files. The file with the most scores is
  // used, and the other files must agree with it. A text log has rounded values, so it is used only
  // if no other log has scores.
  void add_metric(const std::string& name, std::vector<Candidate> candidates) {
    std::ranges::stable_sort(candidates, std::greater(), [](const Candidate& candidate) {
      const size_t scores = candidate.joined.scores.size();
      const bool is_exact = scores > 0 && candidate.series->kind != logs::Kind::text;
      return std::tuple(is_exact, scores, candidate.joined.doubt.empty(),
                        candidate.joined.is_ambiguous);
    });
    const Candidate& best = candidates.front();
    if (best.joined.scores.empty()) {
      const auto ambiguous = std::ranges::find_if(
          candidates, [](const Candidate& candidate) { return candidate.joined.is_ambiguous; });
      result.objections[name] =
          ambiguous != candidates.end()
              ? fmt::format("{} has {}, but {}. {}", file_of(*ambiguous), quote(name),
                            ambiguous->joined.doubt, kGiveTable)
              : fmt::format("{} has {}, but at no step or epoch of a checkpoint. {}", file_of(best),
                            quote(name), kGiveTable);
      return;
    }
    for (const Candidate& candidate : candidates) {
      const bool is_rounded = candidate.series->kind == logs::Kind::text;
      if (is_rounded && best.series->kind != logs::Kind::text) continue;
      if (!candidate.joined.doubt.empty() && &candidate != &best) continue;
      add_scores(name, candidate, best);
    }
    if (!best.joined.doubt.empty()) {
      result.doubts[name].add(Code::doubtful_score,
                              "the scores in {} may belong to other checkpoints: {}. {}",
                              file_of(best), best.joined.doubt, kGiveTable);
    }
  }

  void add_scores(const std::string& name, const Candidate& candidate, const Candidate& best) {
    for (const auto& [member, score] : candidate.joined.scores) {
      const std::string file = quote(score.cell.file->path.native());
      if (!score.cell.ambiguous_text.empty()) {
        result.objections[name] = fmt::format(
            "{} has the score {}, whose comma may or may not mark thousands. Write scores with a "
            "decimal point, and no other mark",
            file, quote(score.cell.ambiguous_text));
      }
      const std::string source = fmt::format("{} in {}{}", quote(name), file,
                                             score.place.empty() ? "" : " at " + score.place);
      const auto [known, is_new] =
          result.by_metric[name].emplace(member, FoundScore{score.cell.value, source});
      if (is_new || agree_as_scores(known->second.value, score.cell.value)) continue;
      result.objections[name] = fmt::format(
          "{} and {} give {} different values of {}. Name the right log with "
          "--metrics-from",
          file_of(best), file, quote(member->text), quote(name));
    }
  }

  const std::string& metric_;
  bool is_named_by_user_;
};

}  // namespace

bool agree_as_scores(double a, double b) {
  return std::isfinite(a) == std::isfinite(b) &&
         !(std::abs(a - b) > 1e-4 + (1e-4 * std::max(std::abs(a), std::abs(b))));
}

ScoresInLogs read_logged_scores(const Run& run, std::span<Member* const> members,
                                const std::string& metric, const fs::path& named) {
  std::set<fs::path> checkpoints;
  std::map<fs::path, std::vector<Member*>> by_home;
  for (Member* member : members) {
    const fs::path& own = member->tree.empty() ? member->path : member->tree;
    checkpoints.insert(own);
    by_home[folder_above(own)].push_back(member);
  }
  LogJoiner joiner(metric, !named.empty());
  if (!named.empty()) {
    joiner.read(as_input(named), members, checkpoints);
    return std::move(joiner.result);
  }
  // If a resumed training saved into a new folder, each folder's checkpoints take their scores from
  // the log nearest to that folder.
  for (const auto& [home, own] : by_home) {
    std::set<fs::path> skipped = checkpoints;
    for (const fs::path& place : log_search_folders(home, run, by_home.size() == 1)) {
      if (!is_folder(place) || joiner.read(place, own, skipped)) break;
      skipped.insert(place);
    }
  }
  return std::move(joiner.result);
}

}  // namespace ckavg
