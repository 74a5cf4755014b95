// Where files live. All reading, listing, publishing and deleting goes through a Store.
//
// Code above this assumes no renaming, no inodes and no locks that work. What keeps files safe is
// that every call which destroys something is told what the caller saw there, and does nothing if
// that has changed.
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

/// A local path, or a URL such as "s3://bucket/run". Above the stores it is only ever used as text.
using Location = std::filesystem::path;

struct Status {
  enum class Kind : uint8_t { absent, file, folder, other };

  // These three are of what a link leads to.
  Kind kind = Kind::absent;
  Version version;
  std::string identity;  ///< Two names of one file or folder have the same.

  bool is_link = false;
};

struct Listed {
  std::string name;
  bool is_link = false;
  bool is_folder = false;  ///< False for a link to one.
};

/// A branch of a repository.
struct Revision {
  std::string name;
  Location location;
};

enum class Form : uint8_t { file, folder };

/// A file or a folder that nobody sees until it is committed. Destroying it before that leaves
/// nothing behind. Several threads may add files at once.
class Draft {
 public:
  Draft() = default;
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  virtual ~Draft() = default;

  /// Starts the folder's file `name` or, with an empty name, the one file.
  [[nodiscard]] virtual std::unique_ptr<Sink> create(const std::string& name, uint64_t size) = 0;

  /// Adds a file of the same store, without copying it if the store can.
  virtual void adopt(const std::string& name, const Location& file) = 0;

  /// Takes the place of what is at the destination, and takes over those of its files that are
  /// named in `kept`. If the destination is no longer as `seen`, this changes nothing and gives
  /// false, and can be called again. Kept files may have changed.
  [[nodiscard]] virtual bool commit(const Snapshot& seen, const std::vector<std::string>& kept) = 0;

  /// Where a folder cannot appear in one step, its files appear in the order of their turns, and
  /// those that they replace go in the opposite order.
  std::function<int(const std::string& name)> turn_of;
};

/// Held until it is destroyed, or the process dies.
using Lock = std::shared_ptr<const void>;

/// Any thread may call any of these. A failure is an Error, and is never taken for absence.
class Store {
 public:
  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// Whether each call is a request to a server, and an output is sent in parts.
  [[nodiscard]] virtual bool is_remote() const { return false; }

  /// A remote store may answer `stat` and `list` from what it has learned since this was last
  /// called. Its snapshots are always fresh.
  virtual void refresh() {}

  virtual Status stat(const Location& location) = 0;

  /// Sorted by name, and without the store's own unfinished work.
  virtual std::vector<Listed> list(const Location& folder) = 0;

  virtual Snapshot snapshot(const Location& location) = 0;

  /// The branches of a repository, if the location is one and names no revision.
  virtual std::vector<Revision> revisions(const Location& /*location*/) { return {}; }

  /// The names of the files below `folder` that the server says are being uploaded. They are in no
  /// listing yet. None where the server cannot or may not tell.
  virtual std::vector<std::string> uploads_in_progress(const Location& /*folder*/) { return {}; }

  /// Whether the server could not be reached, so that a local cache has answered for `location`.
  virtual bool is_from_cache(const Location& /*location*/) { return false; }

  /// False once the server's answers have shown that it refuses or ignores conditions on writes.
  /// Locks and commits then rely on a look just before each write.
  virtual bool heeds_conditions(const Location& /*location*/) { return true; }

  /// Its reads give the version that was opened, or else its `check_unchanged` throws.
  virtual SourcePtr open(const Location& file) = 0;

  /// The same from any working folder, with no dots and no trailing slash.
  virtual Location absolute(const Location& location) = 0;

  /// The absolute location, with every link that exists followed.
  virtual Location resolve(const Location& location) = 0;

  /// Throws if it is clear that a draft could not be committed there. It writes nothing.
  virtual void check_writable(const Location& destination, Form form) = 0;

  /// Finishes or undoes what killed processes left at and beside a destination.
  virtual void recover(const Location& destination) = 0;

  /// If `durable`, a commit returns only when it would survive a power cut.
  virtual std::unique_ptr<Draft> begin(const Location& destination, Form form, bool durable) = 0;

  /// Deletes a file, a link or a whole folder. If it is no longer as `seen`, this gives false.
  [[nodiscard]] virtual bool remove(const Location& location, const Snapshot& seen) = 0;

  /// Gives false, and does nothing, if there is something at `to`.
  [[nodiscard]] virtual bool move(const Location& from, const Location& to) = 0;

  /// Makes other callers wait, as far as the store can. While another has the lock, `waiting` is
  /// called again and again, and may throw.
  virtual Lock lock(const Location& file, bool durable, const std::function<void()>& waiting) = 0;
};

/// How many checkpoints on a server are opened side by side.
constexpr unsigned kOpenedAtOnce = 10;

Store& store_of(const Location& location);

bool is_url(const Location& location);

/// A URL's query or password is a secret. This keeps it for the requests, and gives a location that
/// is fit to be shown and recorded: "https://signed@host/path". Any other is given back as it is.
Location without_secrets(const Location& location);

/// What a path that the user gives as an input stands for: it has no secrets, and a repository's
/// folder in the Hub's cache is its snapshot.
Location as_input(const Location& named);

/// Refreshes every store.
void refresh_stores();

/// Every public function starts with one. It refreshes the stores, and passes the buffer and the
/// wish to stop down to them.
class StoreScope {
 public:
  explicit StoreScope(const RunOptions& options);

 private:
  ContextScope context_;
};

/// Makes `store` serve the locations that start with `scheme` and "://". Null takes it away again.
void mount(const std::string& scheme, Store* store);

/// Whether `now` has the same names as `seen`, and the same versions but for those in `kept`.
bool is_as_seen(const Snapshot& now, const Snapshot& seen, const std::vector<std::string>& kept);

}  // namespace ckavg
