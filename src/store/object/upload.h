// An object on its way into a bucket. Nobody sees it until it is published, which S3 does in one
// step.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/s3/bucket.h"
#include "store/workers.h"

namespace ckavg::s3 {

/// Sends in the background. All outboxes together hold at most half of the buffer, or one part.
class Outbox {
 public:
  ~Outbox() { stop(); }

  /// Waits for room for `bytes`, and then starts `send`. It throws if an earlier one has failed.
  void post(uint64_t bytes, std::function<void()> send);

  /// Waits until all is sent. It throws if anything failed.
  void drain();

  /// Gives up what has not been sent.
  void stop() { workers_.stop(); }

 private:
  void wait_until(const std::function<bool()>& is_ready, std::unique_lock<std::mutex>& lock);

  size_t unsent_ = 0;
  std::exception_ptr failure_;
  Workers workers_;
};

class Upload {
 public:
  /// An object of up to `most_held` bytes stays in memory, and is published by one request. With 0
  /// even an empty one is sent as a part. No other upload may have the same `mark`. The outbox must
  /// be stopped before this is destroyed.
  Upload(Bucket& bucket, std::string key, uint64_t size, uint64_t most_held, std::string mark,
         Outbox& outbox);

  /// A part is sent as soon as all of its bytes have been written, each of them once.
  void write(uint64_t offset, std::string_view bytes);

  /// Sends what is left. Bytes that were never written are zeros.
  void finish();

  /// For the engine, which writes through this. It must not outlive the upload.
  [[nodiscard]] std::unique_ptr<Sink> sink();

  /// In place of writing: the server copies that version of another object. If the server cannot
  /// copy, `publish` fetches the bytes and sends them back. The copy does not get `unlike_parts`
  /// parts, so its ETag differs from that of equal bytes which were sent in that many.
  void copy_from(Bucket& bucket, const std::string& key, const Version& version,
                 uint64_t unlike_parts = 0);

  /// Once the outbox is drained, this gives the new version. If what is there is not as `seen`, it
  /// gives nothing, and can be called again unless the upload is overtaken.
  [[nodiscard]] std::optional<Version> publish(const std::optional<Version>& seen,
                                               const Guard& guard);

  /// Whether `publish` failed for good. AWS does not complete a multipart upload with a condition
  /// if the key was written or deleted after the upload began.
  [[nodiscard]] bool is_overtaken() const { return is_overtaken_; }

  /// Deletes the parts, unless it was published. False if the server could not be told.
  bool abort();

  static constexpr uint64_t kPartSize = uint64_t{8} << 20U;

 private:
  struct Part {
    std::string bytes;  // Only while it is being filled.
    uint64_t filled = 0;
    bool is_posted = false;
    std::string etag;
    uint32_t checksum = 0;
  };

  struct Original {
    Bucket* bucket;
    std::string key;
    Version version;

    [[nodiscard]] std::vector<std::string> headers() const;
  };

  [[nodiscard]] uint64_t size_of_part(size_t number) const;
  [[nodiscard]] Call call_for_part(size_t number);
  const std::string& id();
  void post(size_t number);
  [[nodiscard]] Call completion(std::string& body);
  [[nodiscard]] Call publication(std::string& body);
  void relay_original();

  Bucket& bucket_;
  std::string key_;
  uint64_t size_;
  bool is_held_;
  bool sends_checksums_;
  uint64_t part_size_;
  Outbox& outbox_;
  std::string mark_;  // In the object's metadata, by which it is known if an answer is lost.

  std::optional<Original> original_;        // What this is a copy of.
  std::atomic<bool> copies_whole_ = false;  // By one request, and not part by part.
  bool is_overtaken_ = false;

  std::mutex mutex_;
  std::vector<Part> parts_;

  std::mutex id_mutex_;
  std::string id_;  // Empty before it is started, and after it is published.
};

/// How many parts an object was sent in, by its ETag. 0 if it was sent by one request.
uint64_t parts_in(const Version& version);

/// The uploads of one draft, with their outbox. Destroying it aborts those that are not published.
class Uploads {
 public:
  /// Each upload's mark starts with `mark_stem`.
  explicit Uploads(Bucket& bucket, std::string mark_stem = "")
      : bucket_(bucket), mark_stem_(std::move(mark_stem)) {}
  Uploads(const Uploads&) = delete;
  Uploads& operator=(const Uploads&) = delete;
  ~Uploads();

  /// Any thread may call this.
  Upload& add(std::string key, uint64_t size, uint64_t most_held);

  void drain() { outbox_.drain(); }

 private:
  Bucket& bucket_;
  std::string mark_stem_;
  std::mutex mutex_;
  std::list<Upload> uploads_;
  Outbox outbox_;
};

}  // namespace ckavg::s3
