// An object on its way into a bucket. Nobody sees the object until it is published, which the
// server does in one step.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/object/bucket.h"
#include "store/object/outbox.h"
#include "store/object/place.h"

namespace ckavg::objects {

/// The object that an upload is a copy of.
struct Original {
  Bucket* bucket;  ///< Of the same service as the copy's bucket.
  std::string key;
  Version version;
};

/// Gathers what is written into parts. A subclass sends the parts as its service wants them.
class Upload {
 public:
  Upload(NewObject object, Outbox& outbox);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  virtual ~Upload() = default;

  /// A part is sent as soon as all of its bytes have been written, each of them once.
  void write(uint64_t offset, std::string_view bytes);

  /// Sends what is left. Bytes that were never written are zeros.
  void finish();

  /// For the engine, which writes through this. The sink must not outlive the upload.
  [[nodiscard]] std::unique_ptr<Sink> sink();

  /// Whether the bytes stay in memory until `publish`, so that the outbox has no part in it.
  [[nodiscard]] bool is_held() const {
    return object_.most_held > 0 && object_.size <= object_.most_held;
  }

  /// In place of writing: the server copies another object.
  virtual void copy_from(Original original) = 0;

  /// Once the outbox is drained, this gives the new version. If the key is not as `seen`, it gives
  /// nothing, and can be called again unless the upload is overtaken.
  [[nodiscard]] virtual std::optional<Version> publish(const std::optional<Version>& seen,
                                                       const Guard& guard) = 0;

  /// Whether `publish` failed for good. AWS does not complete a multipart upload with a condition
  /// if the key was written or deleted after the upload began.
  [[nodiscard]] virtual bool is_overtaken() const { return false; }

  /// Deletes the parts that are on the server. False if the server could not be told.
  virtual bool abort() = 0;

  static constexpr uint64_t kPartSize = uint64_t{8} << 20U;

 protected:
  /// AWS allows ten times as many parts, but Scaleway only these.
  static constexpr uint64_t kFewParts = 1000;

  /// The outbox calls this, for several parts at once. Parts are numbered from 0.
  virtual void send_part(size_t number, std::string_view bytes) = 0;

  [[nodiscard]] static uint64_t part_size_for(uint64_t size);

  /// Starts afresh with parts of this size. Even an empty object has one part.
  void divide_into(uint64_t part_size);

  [[nodiscard]] const NewObject& object() const { return object_; }
  [[nodiscard]] Outbox& outbox() const { return outbox_; }
  [[nodiscard]] size_t part_count() const { return parts_.size(); }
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

/// The uploads of one draft, with their outbox. Destroying it aborts those that are not published.
class Uploads {
 public:
  /// Each upload's mark starts with `mark_stem`.
  explicit Uploads(Place destination, std::string mark_stem = "")
      : destination_(std::move(destination)), mark_stem_(std::move(mark_stem)) {}
  Uploads(const Uploads&) = delete;
  Uploads& operator=(const Uploads&) = delete;
  ~Uploads();

  /// Gives the object its mark and the place for its pieces, and starts its upload. Any thread may
  /// call this.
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

/// A CRC as both S3 and Google write it: the four bytes in Base64, the highest first.
std::string in_base64(uint32_t checksum);

}  // namespace ckavg::objects
