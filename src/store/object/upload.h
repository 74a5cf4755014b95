// Uploads of objects to a bucket. An object is invisible until it is published, which the server
// does atomically.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "store/object/bucket.h"
#include "store/object/outbox.h"
#include "store/object/place.h"

namespace ckavg::objects {

/// The source object of a server-side copy.
struct CopySource {
  Bucket* bucket;  ///< Of the same service as the copy's bucket.
  std::string key;
  Version version;
};

/// A run of an output's bytes that the server may copy from one of its own objects.
struct ServerRun {
  CopiedRun run;
  CopySource object;
};

/// Returns the object that a source reads, if the object is in the same service as the upload.
using ObjectFinder = std::function<std::optional<CopySource>(const Source&)>;

/// Gathers written bytes into parts. Each service's subclass sends the parts in its own way.
class Upload {
 public:
  Upload(NewObject object, Outbox& outbox);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  virtual ~Upload() = default;

  /// Writes a range. Each byte may be written only once. A part is sent as soon as it is full.
  void write(uint64_t offset, std::string_view bytes);

  /// Sends the remaining parts. Bytes that were never written are zeros.
  void finish();

  /// Has the server copy as much of `runs` as it can, and returns the ranges that must then not be
  /// written. A server that cannot copy is no error. Call this before any write.
  [[nodiscard]] virtual ByteRanges take_over(std::span<const ServerRun> runs) = 0;

  /// Returns a Sink that forwards to `write`, `take_over` and `finish`. The sink must not outlive
  /// the upload.
  [[nodiscard]] std::unique_ptr<Sink> sink(ObjectFinder find_object);

  /// Whether the bytes stay in memory until `publish`, and so bypass the outbox.
  [[nodiscard]] bool is_held() const {
    return object_.most_held > 0 && object_.size <= object_.most_held;
  }

  /// Has the server copy another object. Call this in place of `write`.
  virtual void copy_from(CopySource original) = 0;

  /// Makes the object visible, and returns its version. The outbox must be drained first. Returns
  /// nullopt if the key's version is not `seen`, where a `seen` of nullopt means that the key must
  /// not exist. The call can then be repeated, unless `is_overtaken`.
  [[nodiscard]] virtual std::optional<Version> publish(const std::optional<Version>& seen,
                                                       const Guard& guard) = 0;

  /// Whether `publish` failed for good. AWS does not complete a multipart upload with a condition
  /// if the key was written or deleted after the upload began.
  [[nodiscard]] virtual bool is_overtaken() const { return false; }

  /// Deletes the parts that are on the server. Returns false if that request failed.
  virtual bool abort() = 0;

  static constexpr uint64_t kPartSize = uint64_t{8} << 20U;

 protected:
  /// Scaleway's limit on the parts of an upload. AWS allows ten times as many.
  static constexpr uint64_t kFewParts = 1000;

  /// Sends one part. The outbox calls this for several parts at once. Parts are numbered from 0.
  virtual void send_part(size_t number, std::string_view bytes) = 0;

  [[nodiscard]] static uint64_t part_size_for(uint64_t size);

  /// Starts afresh with parts of this size. Even an empty object has one part.
  void divide_into(uint64_t part_size);

  /// Keeps the bytes in memory until `publish`. The object must have one part.
  void hold() { object_.most_held = object_.size; }

  /// Notes that the server copies a part, so that `finish` does not send the part.
  void leave_to_server(size_t number) { parts_[number].is_posted = true; }

  /// Calls `copy`, and returns false if that call returns false or fails at the server.
  static bool succeeds(const std::function<bool()>& copy);

  [[nodiscard]] const NewObject& object() const { return object_; }
  [[nodiscard]] Outbox& outbox() const { return outbox_; }
  [[nodiscard]] size_t part_count() const { return parts_.size(); }
  [[nodiscard]] uint64_t part_size() const { return part_size_; }
  [[nodiscard]] uint64_t start_of_part(size_t number) const { return number * part_size_; }
  [[nodiscard]] uint64_t size_of_part(size_t number) const;
  [[nodiscard]] std::string_view held_bytes() const { return parts_.front().bytes; }

 private:
  struct Part {
    std::string bytes;  // Only while the part is being filled, or is held.
    uint64_t filled = 0;
    bool is_posted = false;
  };

  void post(size_t number);

  NewObject object_;
  Outbox& outbox_;
  uint64_t part_size_ = 0;
  std::mutex mutex_;
  std::vector<Part> parts_;
};

/// The uploads of one draft, with their outbox. The destructor aborts any upload that is not
/// published.
class Uploads {
 public:
  /// Each upload's mark starts with `mark_stem`.
  explicit Uploads(Place destination, std::string mark_stem = "")
      : destination_(std::move(destination)), mark_stem_(std::move(mark_stem)) {}
  Uploads(const Uploads&) = delete;
  Uploads& operator=(const Uploads&) = delete;
  ~Uploads();

  /// Fills in the object's `mark` and `pieces_prefix`, and starts its upload. Any thread may call
  /// this.
  Upload& add(NewObject object);

  void drain() { outbox_.drain(); }

 private:
  Place destination_;
  std::string mark_stem_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Upload>> uploads_;
  Outbox outbox_;
};

inline uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

/// Encodes a CRC as both S3 and Google expect: four big-endian bytes in Base64.
std::string in_base64(uint32_t checksum);

}  // namespace ckavg::objects
