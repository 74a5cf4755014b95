// The little that ckavg needs from an object storage service. Folders, drafts, locks and the order
// of publishing are built on this interface, and are the same for every service.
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

/// Runs before each attempt at a write, and throws if the writer has lost its lock. May be empty.
using Guard = std::function<void()>;

/// The server knows who asks, and the policy denies this one request. Unlike credentials that are
/// wrong or have expired, that can stand for a missing object, where the caller may not list.
class Forbidden : public Error {
 public:
  explicit Forbidden(const std::string& message) : Error(ErrorKind::io, message, Cause::denied) {}
};

/// Each upload stores a text of its own, its mark, in the object's metadata. A writer knows its own
/// object by the mark, even if the answer to its request was lost or another wrote equal bytes.
struct MarkedVersion {
  Version version;
  std::string mark;  ///< Empty if ckavg did not write the object.
};

struct Listing {
  std::map<std::string, Version> objects;  ///< By what follows the prefix in their keys.
  std::vector<std::string> folders;
  bool is_whole = true;
};

enum class Depth : uint8_t {
  first_object,
  first_page,  ///< Of the prefix's own objects and folders.
  children,
  all_below,
};

/// Whether a listing of this depth gives subfolders in place of the objects in them.
inline bool stops_at_slashes(Depth depth) {
  return depth == Depth::first_page || depth == Depth::children;
}

/// One answer to a request for a listing. Keys and prefixes are whole.
struct Page {
  std::vector<std::pair<std::string, Version>> objects;
  std::vector<std::string> prefixes;
  std::string next_token;  ///< Empty on the last page.
};

struct LockObject {
  std::string text;
  Version version;
  std::optional<std::chrono::seconds> age;  ///< By the server's clock, if the server gives times.
};

struct NewObject {
  std::string key;
  uint64_t size = 0;

  /// An object of up to this size stays in memory, and is published by one request.
  uint64_t most_held = 0;
  std::string mark;  ///< No other upload may have the same.

  /// Where the parts go, on a service whose parts are objects. See pieces.h.
  std::string pieces_prefix;

  /// A version whose tag the new object must not get, even if the bytes are equal.
  std::optional<Version> unlike;
};

/// Any thread may call any of these. A failure is an Error that says what to set.
class Bucket {
 public:
  Bucket() = default;
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  virtual ~Bucket() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;

  /// Such as "s3://bucket/key".
  [[nodiscard]] virtual std::string url_of(const std::string& key) const = 0;

  /// Whether some request has succeeded, which shows that the credentials are right.
  [[nodiscard]] virtual bool has_let_in() const = 0;

  /// `prefix` is empty or ends in a slash.
  Listing list(const std::string& prefix, Depth depth);

  /// Empty if there is no such object.
  virtual std::optional<MarkedVersion> head(const std::string& key) = 0;

  virtual SourcePtr open(const std::string& key, std::string label) = 0;

  /// The upload sends its parts through `outbox`, which must be stopped before it is destroyed.
  virtual std::unique_ptr<Upload> start_upload(NewObject object, Outbox& outbox) = 0;

  /// The keys below `prefix` whose uploads have begun within the last day, and have not ended.
  virtual std::vector<std::string> uploads_in_progress(const std::string& /*prefix*/) { return {}; }

  /// Whether the parts of an upload are objects of their own, which a kill leaves in the bucket.
  [[nodiscard]] virtual bool uploads_pieces() const { return false; }

  /// False if the object is another version than `seen`. One that is gone already counts as
  /// deleted.
  [[nodiscard]] virtual bool erase(const std::string& key, const Version& seen,
                                   const Guard& guard) = 0;

  /// Deletes any version. This is only for a key that nobody else would write.
  virtual void discard(const std::string& key) = 0;

  /// Empty if there is no such object.
  virtual std::optional<LockObject> read_lock(const std::string& key) = 0;

  /// Writes only over the version `seen`, or only over nothing. False if that condition failed,
  /// which is also the result when an earlier attempt landed and its answer was lost.
  [[nodiscard]] virtual bool write_lock(const std::string& key, const std::string& text,
                                        const std::optional<Version>& seen) = 0;

  /// What the server's answers have shown so far of its conditions on writes.
  enum class Conditions : uint8_t { untested, heeded, ignored };
  [[nodiscard]] virtual Conditions conditions() const = 0;
  virtual void note_conditions(Conditions /*found*/) {}

 private:
  /// `token` is empty for the first page.
  virtual Page list_page(const std::string& prefix, Depth depth, const std::string& token) = 0;
};

}  // namespace ckavg::objects
