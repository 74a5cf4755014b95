// Where files live. All reading, listing, publishing and deleting goes through a Store.
//
// Code above this layer does not rely on renames, inodes or working locks. Instead, every
// destructive call takes a snapshot of what the caller saw at the location, and does nothing if the
// location has changed since.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/context.h"
#include "store/sink.h"
#include "store/source.h"
#include "store/version.h"

namespace ckavg {

/// A local path, or a URL such as "s3://bucket/run". Code outside store/ treats a Location only as
/// text.
using Location = std::filesystem::path;

struct Status {
  enum class Kind : uint8_t { absent, file, folder, other };

  // For a link, these three fields describe the target.
  Kind kind = Kind::absent;
  Version version;
  std::string identity;  ///< Equal for any two names of the same file or folder.

  bool is_link = false;
};

struct Listed {
  std::string name;
  bool is_link = false;
  bool is_folder = false;  ///< False for a link to a folder.
};

/// A branch of a repository.
struct Revision {
  std::string name;
  Location location;
};

enum class Form : uint8_t { file, folder };

/// An output file or folder that is invisible until it is committed. A draft that is destroyed
/// without a commit leaves nothing behind. Several threads may add files at once.
class Draft {
 public:
  Draft() = default;
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  virtual ~Draft() = default;

  /// Starts the file `name` of a folder draft. For a draft of a single file, `name` is empty.
  [[nodiscard]] virtual std::unique_ptr<Sink> create(const std::string& name, uint64_t size) = 0;

  /// Adds an existing file of the same store as `name`, without copying the bytes if possible.
  virtual void adopt(const std::string& name, const Location& file) = 0;

  /// Replaces whatever is at the destination, but carries over the existing files named in `kept`.
  /// If the destination no longer matches `seen`, changes nothing and returns false, and may then
  /// be called again. A change to a kept file does not count as a mismatch.
  [[nodiscard]] virtual bool commit(const Snapshot& seen, const std::vector<std::string>& kept) = 0;

  /// Returns a file's rank in the order of publishing, for stores that cannot replace a folder
  /// atomically. New files appear from the lowest rank to the highest, and old files are deleted in
  /// the opposite order.
  std::function<int(const std::string& name)> turn_of;
};

/// A lock, which is held until the last copy of the pointer is destroyed or the process dies.
using Lock = std::shared_ptr<const void>;

/// The interface to one kind of storage. Any thread may call any method. A failure throws an Error,
/// and is never reported as a missing file.
class Store {
 public:
  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// Whether each call is a request to a server, and an output is sent in parts.
  [[nodiscard]] virtual bool is_remote() const { return false; }

  /// Drops cached metadata. Between calls of this method, a remote store may answer `stat` and
  /// `list` from its cache. Snapshots are always fresh.
  virtual void refresh() {}

  virtual Status stat(const Location& location) = 0;

  /// Returns the folder's entries, sorted by name. Omits the store's own temporary files.
  virtual std::vector<Listed> list(const Location& folder) = 0;

  virtual Snapshot snapshot(const Location& location) = 0;

  /// Returns the branches of a repository, if `location` is a repository and names no revision.
  virtual std::vector<Revision> revisions(const Location& /*location*/) { return {}; }

  /// Returns the names of the files below `folder` that the server says are being uploaded, and
  /// that no listing shows yet. Returns none if the server cannot tell, or denies the request.
  virtual std::vector<std::string> uploads_in_progress(const Location& /*folder*/) { return {}; }

  /// Whether the server could not be reached, so that a local cache has answered for `location`.
  virtual bool is_from_cache(const Location& /*location*/) { return false; }

  /// Returns false once the server has been seen to refuse or ignore conditional writes. Locks and
  /// commits then rely on checking the version just before each write.
  virtual bool heeds_conditions(const Location& /*location*/) { return true; }

  /// Opens a file. Either all reads return the version that was opened, or the source's
  /// `check_unchanged` throws.
  virtual SourcePtr open(const Location& file) = 0;

  /// Returns a location that does not depend on the working folder, and has no "." or ".." and no
  /// trailing slash.
  virtual Location absolute(const Location& location) = 0;

  /// Returns the absolute location, with every link that exists followed.
  virtual Location resolve(const Location& location) = 0;

  /// Throws if a draft clearly could not be committed at `destination`. Writes nothing.
  virtual void check_writable(const Location& destination, Form form) = 0;

  /// Finishes or undoes what killed processes left at and beside a destination.
  virtual void recover(const Location& destination) = 0;

  /// Starts a draft. If `durable`, its commit returns only once the output would survive a power
  /// cut.
  virtual std::unique_ptr<Draft> begin(const Location& destination, Form form, bool durable) = 0;

  /// Deletes a file, a link or a whole folder. Returns false if the location no longer matches
  /// `seen`.
  [[nodiscard]] virtual bool remove(const Location& location, const Snapshot& seen) = 0;

  /// Renames `from` to `to`. Returns false, and does nothing, if `to` exists.
  [[nodiscard]] virtual bool move(const Location& from, const Location& to) = 0;

  /// Takes an exclusive lock, as far as the store supports locks. While another caller holds the
  /// lock, `waiting` is called repeatedly, and may throw to give up.
  virtual Lock lock(const Location& file, bool durable, const std::function<void()>& waiting) = 0;
};

/// How many remote checkpoints are opened in parallel.
constexpr unsigned kOpenedAtOnce = 10;

Store& store_of(const Location& location);

bool is_url(const Location& location);

/// Returns an alias for a web URL that has a query or a password, since both are secrets. The
/// alias, "https://signed@host/path", is safe to print and record. The full URL is kept in memory
/// for requests. Any other location is returned unchanged.
Location without_secrets(const Location& location);

/// Normalises an input that the user named: hides a URL's secrets, and replaces a repository's
/// folder in the Hugging Face cache with its default snapshot.
Location as_input(const Location& named);

/// Refreshes every store.
void refresh_stores();

/// Every public API function starts by creating a StoreScope, which refreshes the stores and puts
/// `buffer` and `should_stop` in the thread's Context.
class StoreScope {
 public:
  explicit StoreScope(const RunOptions& options);

 private:
  ContextScope context_;
};

/// Returns a copy of this thread's context, in which remote files keep their downloads in `cache`.
Context caching_in(std::shared_ptr<DownloadCache> cache);

/// Makes `store` serve the locations that start with `scheme` and "://". A null `store` unmounts
/// the scheme.
void mount(const std::string& scheme, Store* store);

/// Whether `now` has the same names as `seen`, and the same versions except for the files in
/// `kept`.
bool is_as_seen(const Snapshot& now, const Snapshot& seen, const std::vector<std::string>& kept);

}  // namespace ckavg
