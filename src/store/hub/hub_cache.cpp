#include "store/hub/hub_cache.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::hub {
namespace {

Location setting_or(std::initializer_list<const char*> names, const Location& usual) {
  const std::string named = environment(names);
  if (named.starts_with("~/")) return environment({"HOME"}) + named.substr(1);
  return named.empty() ? usual : Location(named);
}

bool is_cached_repository(const Location& folder) {
  return base_name(folder).starts_with("models--") && is_folder(folder / "snapshots");
}

}  // namespace

Location home_folder() {
  const Location cache = setting_or({"XDG_CACHE_HOME"}, environment({"HOME"}) + "/.cache");
  return setting_or({"HF_HOME"}, cache / "huggingface");
}

Location cached_repository(const std::string& kind, const std::string& name) {
  const Location cache =
      setting_or({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home_folder() / "hub");
  return cache / (kind + "--" + join(split(name, '/'), "--"));
}

std::optional<Location> cached_snapshot(const Location& folder, const std::string& revision) {
  const Location ref = folder / "refs" / revision;
  const bool is_inside = starts_with(ref.lexically_normal(), (folder / "refs").lexically_normal());
  const std::string commit = is_inside && is_file(ref) ? trimmed(read_small_file(ref)) : revision;
  const Location snapshot = folder / "snapshots" / commit;
  return is_hexadecimal(commit) && is_folder(snapshot) ? std::optional(snapshot) : std::nullopt;
}

std::vector<Revision> cached_revisions(const Location& folder) {
  std::vector<Revision> revisions;
  if (!is_cached_repository(folder) || !is_folder(folder / "refs")) return revisions;
  // A branch's name may have slashes. What is under "refs", such as a pull request, is no branch.
  for (const auto& [name, version] : snapshot_of(folder / "refs")) {
    const auto snapshot = name.starts_with("refs/") ? std::nullopt : cached_snapshot(folder, name);
    if (snapshot) revisions.push_back({name, *snapshot});
  }
  return revisions;
}

Location default_snapshot(const Location& location) {
  if (!is_cached_repository(location)) return location;
  const std::vector<Revision> revisions = cached_revisions(location);
  const auto main = std::ranges::find(revisions, "main", &Revision::name);
  if (main != revisions.end()) return main->location;
  const std::vector<std::string> commits = list_folder(location / "snapshots");
  if (commits.size() == 1) return location / "snapshots" / commits.front();
  fail(ErrorKind::selection, "{} has {}, and none is of 'main'. Name one in its folder 'snapshots'",
       quote(location.native()), count_of(commits.size(), "snapshot"));
}

}  // namespace ckavg::hub
