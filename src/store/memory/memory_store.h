#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "store/store.h"

namespace ckavg {

/// An in-memory store for tests, which serves SCHEME://... until it is destroyed. As in a bucket, a
/// folder exists only while it holds a file.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(std::string scheme = "mem");
  ~MemoryStore() override;

  /// Called before each operation, on the caller's thread, with the operation's name: "stat",
  /// "list", "snapshot", "open", "read", "write", "commit", "remove", "move" or "lock". The hook
  /// may throw to fail the operation, sleep to delay it, or change the store.
  std::function<void(std::string_view operation, const Location&)> before;

  /// If false, every caller gets the lock at once, as on a filesystem whose locks are local to each
  /// machine.
  bool has_locks = true;

  // These methods simulate changes by other programs. None of them calls `before`.
  void write(const Location& file, std::string bytes);
  void link(const Location& name, const Location& target);
  void erase(const Location& location);
  void copy(const Location& from, const Location& to);

  /// Returns the bytes of every file at or below `location`, keyed by full name. Omits links.
  std::map<std::string, std::string> contents(const Location& location);

  Status stat(const Location& location) override;
  std::vector<Listed> list(const Location& folder) override;
  Snapshot snapshot(const Location& location) override;
  SourcePtr open(const Location& file) override;
  Location absolute(const Location& location) override;
  Location resolve(const Location& location) override;
  void check_writable(const Location& /*destination*/, Form /*form*/) override {}
  void recover(const Location& /*destination*/) override {}
  std::unique_ptr<Draft> begin(const Location& destination, Form form, bool durable) override;
  bool remove(const Location& location, const Snapshot& seen) override;
  bool move(const Location& from, const Location& to) override;
  Lock lock(const Location& file, bool durable, const std::function<void()>& waiting) override;

 private:
  class File;
  class MemoryDraft;

  struct Node {
    std::shared_ptr<const std::string> bytes;  // For a link, its target.
    Version version;
  };
  using Nodes = std::map<std::string, Node>;

  void call_before_hook(std::string_view operation, const Location& location) const;
  Node make_node(std::string bytes, bool is_link = false);
  std::string key_of(const Location& location);  // Follows links, except in the last component.
  Nodes nodes_at(const Location& location);      // Keyed by name relative to `location`.
  // Returns a link's target, or `key` itself if it is not a link.
  [[nodiscard]] std::string target_of(const std::string& key) const;
  Snapshot snapshot_locked(const Location& location);
  void put(const Location& location, const Nodes& nodes);

  std::string scheme_;
  std::recursive_mutex mutex_;
  Nodes nodes_;
  std::set<std::string> locked_;
  int64_t clock_ = 0;
};

}  // namespace ckavg
