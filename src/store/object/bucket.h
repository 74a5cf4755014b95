// The operations that ckavg needs from an object storage service. Folders, drafts, locks and the
// order of publishing are built on this interface, and are the same for every service.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/error.h"
#include "store/store.h"

namespace ckavg::objects {

class Outbox;
class Upload;

/// A callback that runs before each attempt at a write, and throws if the writer has lost its lock.
/// May be empty.
using Guard = std::function<void()>;

/// Thrown when the server's access policy denies one request, as opposed to rejecting wrong or
/// expired credentials. If the caller may not list the bucket, a missing object is denied like this
/// too.
class Forbidden : public Error {
 public:
  explicit Forbidden(const std::string& message) : Error(ErrorKind::io, message, Cause::denied) {}
};

/// An object's version and its mark. A mark is a unique string that each upload stores in the
/// object's metadata. A writer recognises its own object by the mark, even if the response to its
/// request was lost or another writer stored equal bytes.
struct MarkedVersion {
  Version version;
  std::string mark;  ///< Empty if ckavg did not write the object.
};

struct Listing {
  std::map<std::string, Version> objects;  ///< Keyed by the part of the key after the prefix.
  std::vector<std::string> folders;
  /// False if the listing stopped before the last page.
  bool is_whole = true;
};

/// How much a listing fetches.
enum class Depth : uint8_t {
  first_object,
  first_page,  ///< One page of the objects and folders directly under the prefix.
  children,
  all_below,
};

/// Whether a listing of this depth returns subfolders in place of the objects in them.
inline bool stops_at_slashes(Depth depth) {
  return depth == Depth::first_page || depth == Depth::children;
}

/// One page of a listing. Keys and prefixes are full names, not relative ones.
struct Page {
  std::vector<std::pair<std::string, Version>> objects;
  std::vector<std::string> prefixes;
  std::string next_token;  ///< Empty on the last page.
};

struct LockObject {
  std::string text;
  Version version;
  std::optional<std::chrono::seconds> age;  ///< By the server's clock, if the server reports times.
};

/// Describes an object that is about to be uploaded.
struct NewObject {
  std::string key;
  uint64_t size = 0;

  /// An object of up to this size stays in memory, and is published by one request.
  uint64_t most_held = 0;
  std::string mark;  ///< Unique to this upload. See MarkedVersion.

  /// The prefix for the upload's parts, on a service that stores each part as an object. See
  /// pieces.h.
  std::string pieces_prefix;

  /// A version whose tag the new object must not get, even if the bytes are equal.
  std::optional<Version> unlike;
};

/// One bucket of a service. Any thread may call any method. A failure throws an Error whose message
/// says which setting to change.
class Bucket {
 public:
  Bucket() = default;
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  virtual ~Bucket() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;

  /// Returns a URL such as "s3://bucket/key".
  [[nodiscard]] virtual std::string url_of(const std::string& key) const = 0;

  /// Whether some request has succeeded, which shows that the credentials are right.
  [[nodiscard]] virtual bool has_had_success() const = 0;

  /// Lists the keys below `prefix`, which must be empty or end in a slash.
  Listing list(const std::string& prefix, Depth depth);

  /// Returns the object's version and mark, or nullopt if there is no such object.
  virtual std::optional<MarkedVersion> head(const std::string& key) = 0;

  virtual SourcePtr open(const std::string& key, std::string label) = 0;

  /// Starts an upload that sends its parts through `outbox`. The outbox must be stopped before the
  /// upload is destroyed.
  virtual std::unique_ptr<Upload> start_upload(NewObject object, Outbox& outbox) = 0;

  /// Returns the keys below `prefix` whose uploads began within the last day, and have not ended.
  virtual std::vector<std::string> uploads_in_progress(const std::string& /*prefix*/) { return {}; }

  /// Whether an upload's parts are separate objects, which stay in the bucket if the writer is
  /// killed.
  [[nodiscard]] virtual bool uploads_pieces() const { return false; }

  /// Deletes the object, or returns false if its version is not `seen`. An object that is already
  /// gone counts as deleted.
  [[nodiscard]] virtual bool erase(const std::string& key, const Version& seen,
                                   const Guard& guard) = 0;

  /// Deletes the object, whatever its version. Use this only for a key that nobody else would
  /// write.
  virtual void discard(const std::string& key) = 0;

  /// Returns the lock object at `key`, or nullopt if there is none.
  virtual std::optional<LockObject> read_lock(const std::string& key) = 0;

  /// Writes the lock object only if its version is `seen` or, if `seen` is nullopt, only if it does
  /// not exist. Returns false if that condition failed, which also happens when an earlier attempt
  /// succeeded but its response was lost.
  [[nodiscard]] virtual bool write_lock(const std::string& key, const std::string& text,
                                        const std::optional<Version>& seen) = 0;

  /// Whether the server enforces conditional writes, as far as its responses have shown.
  enum class Conditions : uint8_t { untested, heeded, ignored };
  [[nodiscard]] virtual Conditions conditions() const = 0;
  virtual void note_conditions(Conditions /*found*/) {}

 private:
  /// Fetches one page of a listing. `token` is empty for the first page.
  virtual Page list_page(const std::string& prefix, Depth depth, const std::string& token) = 0;
};

}  // namespace ckavg::objects
