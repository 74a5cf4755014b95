#include "store/hub/hub_store.h"

#include <algorithm>
#include <mutex>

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

std::string find_cached_commit(const Address& address) {
  std::string wanted = address.revision.empty() ? "main" : address.revision;
  if (is_hexadecimal(wanted) && is_folder(cache_of(address) / "snapshots" / wanted)) return wanted;
  for (const Revision& revision : cached_revisions(cache_of(address))) {
    if (revision.name == wanted) return revision.location.filename();
  }
  http::Purpose{"open", address.root().native()}.fail(
      Cause::missing, "it is not in the local cache, and HF_HUB_OFFLINE is set");
}

Tree list_cached_tree(const Address& address, const std::string& commit) {
  const Location snapshot = cache_of(address) / "snapshots" / commit;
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

// The files at or below `path`, by their names within it.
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
    // A run has a branch for each of hundreds of steps, and most of them are never listed.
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
    for (const Location& copy : {cache_of(*address) / "blobs" / version.tag,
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
      branches = list_branches(*address);
    }
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, commit] : branches) {
      address->revision = name;
      commits_.emplace(address->root(), commit);
      found.push_back({name, address->root()});
    }
    return found;
  }

  void refresh() override {
    const std::scoped_lock lock(mutex_);
    commits_.clear();
    if (is_offline()) trees_.clear();  // The cache may have grown, though a commit never changes.
  }

 private:
  // Two threads may both ask the Hub, and then the first answer counts.
  template <typename Value, typename Find>
  Value recall(std::map<std::string, Value>& known, const std::string& key, const Find& find) {
    std::unique_lock lock(mutex_);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    lock.unlock();
    Value value = find();
    lock.lock();
    return known.emplace(key, std::move(value)).first->second;
  }

  std::string commit_of(const Address& address) {
    Address named = address;
    if (named.revision.empty()) named.revision = "main";
    return recall(commits_, named.root(), [&] {
      return is_offline() ? find_cached_commit(address) : find_commit(address);
    });
  }

  std::shared_ptr<const Tree> tree_of(const Address& address, const std::string& commit) {
    return recall(trees_, address.repository + '@' + commit, [&] {
      return std::make_shared<const Tree>(
          (is_offline() ? list_cached_tree : list_tree)(address, commit));
    });
  }

  std::mutex mutex_;
  std::map<std::string, std::string> commits_;
  std::map<std::string, std::shared_ptr<const Tree>> trees_;
};

}  // namespace

Store& hub_store() {
  static HubStore store;
  return store;
}

}  // namespace ckavg::hub
