#include "commands/ring/pruning.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg {
namespace {

bool is_expired(const Tracked& item) { return item.status == Tracked::Status::expired; }

void expire_beyond(std::vector<Tracked>& list, int64_t kept, const Retention& retention) {
  if (kept < 0) return;
  int64_t counted = 0;
  for (Tracked& item : std::views::reverse(list)) {
    if (item.status == Tracked::Status::spared || is_expired(item) || ++counted <= kept) continue;
    const bool is_needed = item.is_live() && item.position == retention.newest;
    if (!is_needed && !retention.inputs.contains(item.path)) item.status = Tracked::Status::expired;
  }
}

// An index of the symbolic links in a run's folders and one level below, such as "best/model.pt".
class Links {
 public:
  explicit Links(const RingState& state) {
    std::set<Location> folders = {state.folder};
    for (const Tracked& item : state.averages) tracked_.insert(item.path.native());
    for (const Tracked& item : state.checkpoints) {
      // `watch` deletes only averages, so its many checkpoint folders are not searched for links.
      if (state.command == "watch") tracked_.insert(item.path.native());
      folders.insert(item.path.parent_path());
      if (!item.link.empty()) folders.insert(item.link.parent_path());
    }
    for (const Location& folder : folders) add(folder, true);
  }

  // Returns a link that points into `files` from outside them, or an empty path.
  [[nodiscard]] Location find_link_into(const Inventory& files) const {
    for (const Location& location : files.locations()) {
      for (const auto& [link, target] : targets_) {
        if (starts_with(target, location) && !starts_with(link, location)) return link;
      }
    }
    return {};
  }

 private:
  void add(const Location& folder, bool goes_deeper) {
    // A bucket has no links, and searching one would take a request for each checkpoint.
    if (store_of(folder).is_remote() || !is_folder(folder)) return;
    for (const Listed& item : store_of(folder).list(folder)) {
      if (!item.is_link && !(item.is_folder && goes_deeper)) continue;
      const Location path = folder / item.name;
      if (item.is_link && status_of(path).kind != Status::Kind::absent) {
        targets_.emplace(path, resolved(path));
      } else if (item.is_folder && !tracked_.contains(path.native())) {
        add_if_readable(path);
      }
    }
  }

  // Another user's private folder must not stop all pruning.
  void add_if_readable(const Location& folder) {
    if (status_of(folder / ".").kind == Status::Kind::folder) add(folder, false);
  }

  std::set<std::string> tracked_;
  std::map<Location, Location> targets_;
};

}  // namespace

void expire(RingState& state, const Retention& retention) {
  expire_beyond(state.averages, retention.averages, retention);
  expire_beyond(state.checkpoints, retention.checkpoints, retention);
  if (retention.checkpoints >= 0) {
    std::erase_if(state.checkpoints,
                  [](const Tracked& item) { return is_expired(item) && item.is_borrowed; });
    sort_by_age(state.checkpoints);
  }
  if (retention.averages >= 0) sort_by_age(state.averages);
}

Pruning prune(const RingState& state, const RunOptions& options, bool is_dry_run) {
  Pruning done;
  std::optional<Links> links;
  std::set<Location> recovered = {state.folder};
  const auto prune_one = [&](const Tracked& item) {
    // A deletion that was killed may have left the file under a hidden temporary name.
    if (!is_dry_run && recovered.insert(item.path.parent_path()).second)
      store_of(item.path).recover(item.path);
    if (!links) links.emplace(state);
    const CheckpointOnDisk found(item.path, options);
    if (const Location link = links->find_link_into(found.files()); !link.empty()) {
      done.diagnostics.add(Code::link_target_kept, "{} is kept for as long as {} leads to it",
                           quote(base_name(item.path)), quote(base_name(link)));
      return;
    }
    const bool may_go =
        found.files().empty() || found.is_unchanged_since(item) || is_remnant(item.path);
    if (may_go && (is_dry_run || found.files().remove())) {
      done.gone.push_back(item.path);
      return;
    }
    done.changed.push_back(item.path);
    done.diagnostics.add(Code::not_deleted,
                         "{} has changed since the ring recorded it, so it is not deleted",
                         quote(item.path.native()));
  };
  for (const auto* list : {&state.averages, &state.checkpoints}) {
    for (const Tracked& item : *list) {
      try {
        if (is_expired(item)) prune_one(item);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::interrupted) throw;
        // The new average is already saved, so only warn. The next step tries the deletion again.
        done.diagnostics.add(Code::not_deleted, "{}", error.what());
      }
    }
  }
  return done;
}

void Pruning::apply_to(RingState& state) const {
  const auto is_among = [](const std::vector<Location>& paths, const Tracked& item) {
    return is_expired(item) && std::ranges::count(paths, item.path) > 0;
  };
  std::erase_if(state.checkpoints, [&](const Tracked& item) {
    return is_among(gone, item) || is_among(changed, item);
  });
  // A changed average stays in the state as spared, so that a later step that needs the same name
  // does not replace the file.
  std::erase_if(state.averages, [&](const Tracked& item) { return is_among(gone, item); });
  for (Tracked& item : state.averages) {
    if (is_among(changed, item)) item.status = Tracked::Status::spared;
  }
}

}  // namespace ckavg
