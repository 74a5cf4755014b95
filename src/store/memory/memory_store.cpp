#include "store/memory/memory_store.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <thread>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg {

class MemoryStore::File final : public Source {
 public:
  File(MemoryStore& store, const Location& location, const Node& node)
      : Source(location, node.bytes->size(), node.version), store_(store), bytes_(node.bytes) {}

  void check_in_place() const override {
    if (store_.stat(label()).version == version()) return;
    fail(ErrorKind::io, "{} changed while it was being read", quote(label()));
  }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    store_.call_before_hook("read", label());
    bytes_->copy(out.data(), out.size(), offset);
  }

  MemoryStore& store_;
  std::shared_ptr<const std::string> bytes_;
};

class MemoryStore::MemoryDraft final : public Draft {
 public:
  MemoryDraft(MemoryStore& store, Location destination)
      : store_(store), destination_(std::move(destination)) {}

  std::unique_ptr<Sink> create(const std::string& name, uint64_t size) override {
    store_.call_before_hook("write", file_in(destination_, name));
    const std::scoped_lock lock(store_.mutex_);
    return memory_sink(files_[name], size);
  }

  void adopt(const std::string& name, const Location& file) override {
    const SourcePtr source = store_.open(file);
    create(name, source->size())->write(0, source->read(0, source->size()));
  }

  bool commit(const Snapshot& seen, const std::vector<std::string>& kept) override {
    store_.call_before_hook("commit", destination_);
    const std::scoped_lock lock(store_.mutex_);
    if (!is_as_seen(store_.snapshot_locked(destination_), seen, kept)) return false;
    const Nodes old = store_.nodes_at(destination_);
    Nodes nodes;
    for (const std::string& name : kept) nodes[name] = old.at(name);
    for (const auto& [name, bytes] : files_) {
      nodes[name] = store_.make_node({bytes.begin(), bytes.end()});
    }
    store_.put(destination_, nodes);
    return true;
  }

 private:
  MemoryStore& store_;
  Location destination_;
  std::map<std::string, std::vector<char>> files_;
};

MemoryStore::MemoryStore(std::string scheme) : scheme_(std::move(scheme)) { mount(scheme_, this); }

MemoryStore::~MemoryStore() { mount(scheme_, nullptr); }

void MemoryStore::call_before_hook(std::string_view operation, const Location& location) const {
  if (before) before(operation, location);
}

MemoryStore::Node MemoryStore::make_node(std::string bytes, bool is_link) {
  const Version version{.size = bytes.size(), .modified = ++clock_, .is_link = is_link};
  return {std::make_shared<const std::string>(std::move(bytes)), version};
}

std::string MemoryStore::key_of(const Location& location) {
  std::string key;
  for (const std::string& name : split(absolute(location).native(), '/')) {
    key = key.empty() ? name : target_of(key) + '/' + name;
  }
  return key;
}

std::string MemoryStore::target_of(const std::string& key) const {
  const auto found = nodes_.find(key);
  return found != nodes_.end() && found->second.version.is_link ? *found->second.bytes : key;
}

MemoryStore::Nodes MemoryStore::nodes_at(const Location& location) {
  const std::string key = key_of(location);
  if (const auto file = nodes_.find(key); file != nodes_.end()) return {{"", file->second}};
  Nodes found;
  const std::string prefix = key + '/';
  for (auto node = nodes_.lower_bound(prefix);
       node != nodes_.end() && node->first.starts_with(prefix); ++node) {
    found.emplace(node->first.substr(prefix.size()), node->second);
  }
  return found;
}

Snapshot MemoryStore::snapshot_locked(const Location& location) {
  Snapshot files;
  for (const auto& [name, node] : nodes_at(location)) files.emplace(name, node.version);
  return files;
}

void MemoryStore::put(const Location& location, const Nodes& nodes) {
  const Location key = key_of(location);
  for (const auto& [name, node] : nodes_at(key)) nodes_.erase(file_in(key, name));
  for (const auto& [name, node] : nodes) nodes_[file_in(key, name)] = node;
}

void MemoryStore::write(const Location& file, std::string bytes) {
  const std::scoped_lock lock(mutex_);
  put(file, {{"", make_node(std::move(bytes))}});
}

void MemoryStore::link(const Location& name, const Location& target) {
  const std::scoped_lock lock(mutex_);
  put(name, {{"", make_node(resolve(target), true)}});
}

void MemoryStore::erase(const Location& location) {
  const std::scoped_lock lock(mutex_);
  put(location, {});
}

void MemoryStore::copy(const Location& from, const Location& to) {
  const std::scoped_lock lock(mutex_);
  Nodes nodes = nodes_at(from);
  for (auto& [name, node] : nodes) node = make_node(*node.bytes, node.version.is_link);
  put(to, nodes);
}

std::map<std::string, std::string> MemoryStore::contents(const Location& location) {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string> files;
  for (const auto& [name, node] : nodes_at(location)) {
    if (!node.version.is_link) files.emplace(file_in(location, name), *node.bytes);
  }
  return files;
}

Status MemoryStore::stat(const Location& location) {
  call_before_hook("stat", location);
  const std::scoped_lock lock(mutex_);
  const std::string own_key = key_of(location);
  const std::string key = target_of(own_key);
  Status status{.is_link = key != own_key};
  const auto inside = nodes_.lower_bound(key + '/');
  if (const auto file = nodes_.find(key); file != nodes_.end()) {
    status.kind = Status::Kind::file;
    status.version = file->second.version;
  } else if (inside != nodes_.end() && inside->first.starts_with(key + '/')) {
    status.kind = Status::Kind::folder;
  }
  if (status.kind != Status::Kind::absent) status.identity = key;
  return status;
}

std::vector<Listed> MemoryStore::list(const Location& folder) {
  call_before_hook("list", folder);
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Listed> by_name;
  for (const auto& [path, node] : nodes_at(resolve(folder))) {
    const std::string name = path.substr(0, path.find('/'));
    by_name[name] = {
        .name = name, .is_link = name == path && node.version.is_link, .is_folder = name != path};
  }
  if (by_name.empty() || by_name.contains("")) fail_system("list", folder.native(), ENOENT);
  std::vector<Listed> items;
  for (const auto& [name, item] : by_name) items.push_back(item);
  return items;
}

Snapshot MemoryStore::snapshot(const Location& location) {
  call_before_hook("snapshot", location);
  const std::scoped_lock lock(mutex_);
  return snapshot_locked(location);
}

SourcePtr MemoryStore::open(const Location& file) {
  call_before_hook("open", file);
  const std::scoped_lock lock(mutex_);
  const auto found = nodes_.find(resolve(file));
  if (found == nodes_.end()) fail_system("open", file.native(), ENOENT);
  return std::make_shared<File>(*this, file, found->second);
}

Location MemoryStore::absolute(const Location& location) {
  const std::string start = scheme_ + ":/";
  std::string rest = Location(location.native().substr(start.size())).lexically_normal();
  if (rest.ends_with('/')) rest.pop_back();
  return start + rest;
}

Location MemoryStore::resolve(const Location& location) {
  const std::scoped_lock lock(mutex_);
  return target_of(key_of(location));
}

std::unique_ptr<Draft> MemoryStore::begin(const Location& destination, Form /*form*/,
                                          bool /*durable*/) {
  return std::make_unique<MemoryDraft>(*this, destination);
}

bool MemoryStore::remove(const Location& location, const Snapshot& seen) {
  call_before_hook("remove", location);
  const std::scoped_lock lock(mutex_);
  if (const Snapshot now = snapshot_locked(location); now != seen) return now.empty();
  put(location, {});
  return true;
}

bool MemoryStore::move(const Location& from, const Location& to) {
  call_before_hook("move", from);
  const std::scoped_lock lock(mutex_);
  if (!nodes_at(to).empty()) return false;
  put(to, nodes_at(from));
  put(from, {});
  return true;
}

Lock MemoryStore::lock(const Location& file, bool /*durable*/,
                       const std::function<void()>& waiting) {
  call_before_hook("lock", file);
  if (!has_locks) return nullptr;
  const std::string key = resolve(file);
  const auto try_lock = [&] {
    const std::scoped_lock guard(mutex_);
    return locked_.insert(key).second;
  };
  while (!try_lock()) {
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return {this, [this, key](const void* /*store*/) {
            const std::scoped_lock guard(mutex_);
            locked_.erase(key);
          }};
}

}  // namespace ckavg
