#include "store/hub/hub_store.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "store/files.h"
#include "store/http/client.h"
#include "store/http/read_only_store.h"
#include "store/hub/hub_api.h"
#include "store/hub/hub_cache.h"

namespace ckavg::hub {
namespace {

bool is_offline() { return is_switched_on("HF_HUB_OFFLINE"); }

Location cache_of(const Address& address) {
  return cached_repository(address.kind, address.repository);
}

// A file in the local cache, under its name on the Hub.
class CachedFile final : public Source {
 public:
  CachedFile(std::string label, const Version& listed, SourcePtr file)
      : Source(std::move(label), file->size(), listed), file_(std::move(file)) {}

  void check_unchanged() const override { file_->check_unchanged(); }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    file_->read(offset, out);
    set_delay(file_->delay());
  }

  SourcePtr file_;
};

std::optional<std::string> find_cached_commit(const Address& address) {
  const std::optional<Location> snapshot =
      cached_snapshot(cache_of(address), address.revision.empty() ? "main" : address.revision);
  return snapshot ? std::optional(snapshot->filename().native()) : std::nullopt;
}

std::optional<Tree> list_cached_tree(const Address& address, const std::string& commit) {
  const Location snapshot = cache_of(address) / "snapshots" / commit;
  if (!is_folder(snapshot)) return std::nullopt;
  Tree tree;
  for (const auto& [name, version] : snapshot_of(snapshot)) {
    const Status status = status_of(snapshot / name);
    if (status.kind != Status::Kind::file) continue;
    tree[name] = status.version;
    if (!status.is_link) continue;
    const std::string blob = resolved(snapshot / name).filename();
    tree[name] = {.size = status.version.size, .tag = blob, .hash = blob};
  }
  return tree;
}

// Lists the branches on the Hub. If the Hub is unreachable, only suggests the local cache, which
// may hold just a few of a training run's branches.
std::map<std::string, std::string> list_branches_or_advise(const Address& address) try {
  return list_branches(address);
} catch (const Error& error) {
  if (error.cause() != Cause::transient || cached_revisions(cache_of(address)).empty()) throw;
  throw Error(
      error.kind(),
      fmt::format("{}. To choose from the branches in the local cache, set HF_HUB_OFFLINE=1",
                  error.what()),
      error.cause());
}

// Returns the files at or below `path`, keyed by their names relative to `path`.
Snapshot files_at(const Tree& tree, const std::string& path) {
  if (const auto file = tree.find(path); file != tree.end()) return {{"", file->second}};
  const std::string prefix = path.empty() ? "" : path + '/';
  Snapshot files;
  for (auto i = tree.lower_bound(prefix); i != tree.end() && i->first.starts_with(prefix); ++i) {
    files.emplace(i->first.substr(prefix.size()), i->second);
  }
  return files;
}

class HubStore final : public http::ReadOnlyStore {
 public:
  Status stat(const Location& location) override {
    const std::optional<Address> address = Address::of(location);
    if (!address) return {};
    const std::string identity = fmt::format("hf://{}/{}@{}/{}", address->kind, address->repository,
                                             commit_of(*address), address->path);
    // Answer for a repository's root without listing it. A training run may have a branch for each
    // of hundreds of steps, and most never need listing.
    if (address->path.empty()) return {.kind = Status::Kind::folder, .identity = identity};
    const Snapshot files = snapshot(location);
    if (files.empty()) return {};
    if (!files.contains("")) return {.kind = Status::Kind::folder, .identity = identity};
    return {.kind = Status::Kind::file, .version = files.at(""), .identity = identity};
  }

  std::vector<Listed> list(const Location& folder) override {
    std::map<std::string, bool> names;
    for (const auto& [path, version] : snapshot(folder)) {
      names[path.substr(0, path.find('/'))] = contains(path, "/");
    }
    std::vector<Listed> listed;
    for (const auto& [name, holds_files] : names) {
      if (!is_one_of(name, {"", ".", ".."}))
        listed.push_back({.name = name, .is_folder = holds_files});
    }
    return listed;
  }

  Snapshot snapshot(const Location& location) override {
    const std::optional<Address> address = Address::of(location);
    return address ? files_at(*tree_of(*address, commit_of(*address)), address->path) : Snapshot();
  }

  SourcePtr open(const Location& file) override {
    const std::optional<Address> address = Address::of(file);
    if (!address) {
      fail(ErrorKind::usage, "{} should have the form hf://ORG/NAME[@REVISION][/PATH]",
           quote(file.native()));
    }
    const std::string commit = commit_of(*address);
    const std::shared_ptr<const Tree> tree = tree_of(*address, commit);
    const auto listed = tree->find(address->path);
    if (listed == tree->end()) {
      http::Purpose{"open", file.native()}.fail(Cause::missing, "the repository has no such file");
    }
    const Version& version = listed->second;
    // Where a filesystem has no links, the cache keeps the bytes in the snapshot.
    for (const Location& copy : {cache_of(*address) / "blobs" / version.hash,
                                 cache_of(*address) / "snapshots" / commit / address->path}) {
      const Status status = status_of(copy);
      if (status.kind != Status::Kind::file || status.version.size != version.size) continue;
      return std::make_shared<CachedFile>(file, version, open_input(copy));
    }
    return open_file(*address, commit, version, file);
  }

  std::vector<Revision> revisions(const Location& location) override {
    std::optional<Address> address = Address::of(location);
    std::vector<Revision> found;
    if (!address || !address->revision.empty() || !address->path.empty()) return found;
    std::map<std::string, std::string> branches;
    if (is_offline()) {
      for (const auto& [name, snapshot] : cached_revisions(cache_of(*address))) {
        branches[name] = snapshot.filename();
      }
    } else {
      branches = list_branches_or_advise(*address);
    }
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, commit] : branches) {
      address->revision = name;
      commits_.emplace(address->root(), commit);
      found.push_back({name, address->root()});
    }
    return found;
  }

  bool is_from_cache(const Location& location) override {
    const std::optional<Address> address = Address::of(location);
    return address && is_cut_off(*address);
  }

  void refresh() override {
    const std::scoped_lock lock(mutex_);
    commits_.clear();
    // A commit never changes, but a listing that came from the local cache may have grown.
    if (is_offline() || !cut_off_.empty()) trees_.clear();
    cut_off_.clear();
  }

 private:
  // Returns `known[key]`, and first fills it with `find()` if it is missing. If two threads both
  // ask the Hub, the first answer is kept.
  template <typename Value, typename Find>
  Value recall(std::map<std::string, Value>& known, const std::string& key, const Find& find) {
    std::unique_lock lock(mutex_);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    lock.unlock();
    Value value = find();
    lock.lock();
    return known.emplace(key, std::move(value)).first->second;
  }

  bool is_cut_off(const Address& address) {
    const std::scoped_lock lock(mutex_);
    return cut_off_.contains(cache_of(address));
  }

  // Returns `from_hub()`, or `from_cache()` if the Hub is down or HF_HUB_OFFLINE is set.
  // `from_cache` returns an optional.
  template <typename FromHub, typename FromCache>
  auto ask_hub_or_cache(const Address& address, const FromHub& from_hub,
                        const FromCache& from_cache) {
    if (is_offline() || is_cut_off(address)) {
      if (auto cached = from_cache()) return std::move(*cached);
    }
    if (is_offline()) {
      http::Purpose{"open", address.root().native()}.fail(
          Cause::missing, "it is not in the local cache, and HF_HUB_OFFLINE is set");
    }
    try {
      return from_hub();
    } catch (const Error& error) {
      auto cached = error.cause() == Cause::transient ? from_cache() : std::nullopt;
      if (!cached) throw;
      const std::scoped_lock lock(mutex_);
      cut_off_.insert(cache_of(address));
      return std::move(*cached);
    }
  }

  std::string commit_of(const Address& address) {
    Address named = address;
    if (named.revision.empty()) named.revision = "main";
    return recall(commits_, named.root(), [&] {
      return ask_hub_or_cache(
          address, [&] { return find_commit(address); },
          [&] { return find_cached_commit(address); });
    });
  }

  std::shared_ptr<const Tree> tree_of(const Address& address, const std::string& commit) {
    return recall(trees_, address.repository + '@' + commit, [&] {
      return std::make_shared<const Tree>(ask_hub_or_cache(
          address, [&] { return list_tree(address, commit); },
          [&] { return list_cached_tree(address, commit); }));
    });
  }

  std::mutex mutex_;
  std::map<std::string, std::string> commits_;
  std::map<std::string, std::shared_ptr<const Tree>> trees_;
  std::set<Location> cut_off_;  // The repositories for which the cache stands in for the Hub.
};

}  // namespace

Store& hub_store() {
  static HubStore store;
  return store;
}

}  // namespace ckavg::hub
