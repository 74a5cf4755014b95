#include "logs/log_files.h"

#include <algorithm>
#include <deque>

#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/conventions.h"
#include "logs/row.h"
#include "model/provenance.h"
#include "store/files.h"

namespace ckavg::logs {
namespace {

namespace fs = std::filesystem;

bool is_event_file(const std::string& name) { return contains(name, "tfevents"); }

bool may_be_log(const std::string& name) {
  static const Pattern logs(R"(.*\.(csv|tsv|jsonl?|ndjson|log|txt|out)|logs?|metrics|stdout)");
  return is_event_file(name) ||
         (logs.match(lowercase(name)) && !describes_model(name) && name != kProvenanceFile);
}

// Returns whether `name` has a date, a time, a job number or a version, which change each time a
// training is restarted.
bool identifies_launch(const std::string& name) {
  static const Pattern start(R"(^version_\d+$|\d{6}|\d{2}[-_:.]\d{2}[-_:.]\d{2})");
  return start.occurs_in(name);
}

bool is_generic_log_folder(const std::string& folder) {
  return contains(folder, "logs") ||
         is_one_of(folder, {"log", "runs", "tb", "tensorboard", "events", "summary", "summaries",
                            "vis_data"});
}

LogFile describe_log(const fs::path& root, const fs::path& relative) {
  LogFile log{.path = root / relative};
  const std::string name = relative.filename();
  for (const fs::path& folder : relative.parent_path()) {
    log.stream += (identifies_launch(folder) ? "*" : folder.native()) + '/';
    const bool tells_scores_apart =
        is_event_file(name)
            ? !identifies_launch(folder) && !is_generic_log_folder(lowercase(folder.native()))
            : names_split(folder.native());
    if (tells_scores_apart) log.prefix += folder.native() + '/';
  }
  if (is_event_file(name)) return log;
  std::string kind = name;
  if (identifies_launch(name)) std::erase_if(kind, [](char c) { return c >= '0' && c <= '9'; });
  log.stream += kind;
  return log;
}

// Pads numbers, so that "version_9" sorts before "version_12".
std::string sorting_key(const LogFile& log) {
  static const Pattern digits(R"((\d+)|(\D+))");
  std::string key;
  for (const Pattern::Groups& part : digits.find_all(log.path.native()))
    key += part[0].empty() ? part[1] : fmt::format("{:0>20}", part[0]);
  return key;
}

}  // namespace

std::vector<LogFile> find_logs(const fs::path& place, const std::set<fs::path>& skipped) {
  constexpr ptrdiff_t kDeepest = 4;
  constexpr size_t kMostFolders = 300;
  if (!is_folder(place)) return {{.path = place}};
  std::vector<std::pair<std::string, LogFile>> found;
  std::deque<fs::path> pending = {""};
  for (size_t listed = 0; !pending.empty() && listed < kMostFolders; ++listed) {
    const fs::path folder = pending.front();
    pending.pop_front();
    for (const Listed& item : store_of(place).list(folder.empty() ? place : place / folder)) {
      const fs::path relative = folder / item.name;
      if (item.name.starts_with('.') || skipped.contains(place / relative)) continue;
      if (item.is_folder && std::distance(relative.begin(), relative.end()) <= kDeepest) {
        pending.push_back(relative);
      } else if (!item.is_folder && may_be_log(item.name) && is_file(place / relative)) {
        LogFile log = describe_log(place, relative);
        found.emplace_back(sorting_key(log), std::move(log));
      }
    }
  }
  std::ranges::sort(found, {}, &std::pair<std::string, LogFile>::first);
  std::vector<LogFile> logs;
  for (auto& [key, log] : found) logs.push_back(std::move(log));
  return logs;
}

}  // namespace ckavg::logs
