// An object on its way into a bucket. Nobody sees it until it is published, which S3 does in one
// step.
#pragma once

#include <exception>
#include <functional>
#include <map>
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
  /// An object of up to `most_held` bytes stays in memory, and is published by one request. The
  /// outbox must be stopped before this is destroyed.
  Upload(Bucket& bucket, std::string key, uint64_t size, uint64_t most_held, Outbox& outbox);

  /// A part is sent as soon as all of its bytes have been written, each of them once.
  void write(uint64_t offset, std::string_view bytes);

  /// Sends what is left. Bytes that were never written are zeros.
  void finish();

  /// In place of writing: the server copies that version of another object.
  void copy_from(const Bucket& bucket, const std::string& key, const Version& version);

  /// Once the outbox is drained, this gives the new version. If what is there is not as `seen`, it
  /// gives nothing, and can be called again.
  [[nodiscard]] std::optional<Version> publish(const std::optional<Version>& seen);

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

  [[nodiscard]] uint64_t size_of_part(size_t number) const;
  [[nodiscard]] Call call_for_part(size_t number);
  const std::string& id();
  void post(size_t number);
  [[nodiscard]] Call completion(std::string& body);

  Bucket& bucket_;
  std::string key_;
  uint64_t size_;
  bool is_held_;
  bool sends_checksums_;
  uint64_t part_size_;
  Outbox& outbox_;
  std::string mark_;  // In the object's metadata, by which it is known if an answer is lost.

  std::mutex mutex_;
  std::vector<Part> parts_;

  std::mutex id_mutex_;
  std::string id_;  // Empty before it is started, and after it is published.
};

}  // namespace ckavg::s3
