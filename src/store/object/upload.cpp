#include "store/object/upload.h"

#include <algorithm>
#include <utility>

#include "base/context.h"
#include "store/object/lease.h"
#include "store/object/pieces.h"

namespace ckavg::objects {
namespace {

class UploadSink final : public Sink {
 public:
  UploadSink(Upload& upload, ObjectFinder find_object)
      : upload_(upload), find_object_(std::move(find_object)) {}

  void write(uint64_t offset, std::string_view bytes) override { upload_.write(offset, bytes); }
  void finish() override { upload_.finish(); }

  ByteRanges take_over(std::span<const CopiedRun> runs) override {
    std::vector<ServerRun> on_server;
    for (const CopiedRun& run : runs) {
      if (run.size <= Upload::kPartSize) continue;
      if (auto object = find_object_(*run.source)) on_server.push_back({run, std::move(*object)});
    }
    return on_server.empty() ? ByteRanges() : upload_.take_over(on_server);
  }

 private:
  Upload& upload_;
  ObjectFinder find_object_;
};

}  // namespace

std::string in_base64(uint32_t checksum) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  const uint64_t padded = uint64_t{checksum} << 4U;
  for (unsigned digit = 6; digit-- > 0;) text += kDigits[(padded >> (6 * digit)) % 64];
  return text + "==";
}

Upload::Upload(NewObject object, Outbox& outbox) : object_(std::move(object)), outbox_(outbox) {
  divide_into(part_size_for(object_.size));
}

// Several parts are being filled while others wait to be sent, so `Context::buffer` bounds the size
// of a part.
uint64_t Upload::part_size_for(uint64_t size) {
  constexpr uint64_t kMostParts = 10'000;
  const uint64_t affordable = std::min(divide_up(size, kFewParts), current_context().buffer / 8);
  return std::max({kPartSize, affordable, divide_up(size, kMostParts)});
}

void Upload::divide_into(uint64_t part_size) {
  part_size_ = part_size;
  parts_.assign(std::max<uint64_t>(divide_up(object_.size, part_size), 1), {});
}

uint64_t Upload::size_of_part(size_t number) const {
  return std::min(part_size_, object_.size - start_of_part(number));
}

void Upload::write(uint64_t offset, std::string_view bytes) {
  if (offset + bytes.size() > object_.size) throw std::logic_error("a write passes the output");
  while (!bytes.empty()) {
    const size_t number = offset / part_size_;
    const uint64_t start = offset % part_size_;
    const size_t count = std::min<uint64_t>(bytes.size(), part_size_ - start);
    Part& part = parts_[number];
    std::unique_lock lock(mutex_);
    if (part.is_posted) throw std::logic_error("a byte of the output is written twice");
    part.bytes.resize(size_of_part(number));
    lock.unlock();
    bytes.copy(&part.bytes[start], count);
    lock.lock();
    part.filled += count;
    const bool is_full = part.filled == size_of_part(number);
    lock.unlock();
    if (is_full && !is_held()) post(number);
    offset += count;
    bytes.remove_prefix(count);
  }
}

void Upload::finish() {
  for (size_t number = 0; number < parts_.size(); ++number) {
    if (parts_[number].is_posted) continue;
    parts_[number].bytes.resize(size_of_part(number));
    if (!is_held()) post(number);
  }
}

std::unique_ptr<Sink> Upload::sink(ObjectFinder find_object) {
  return std::make_unique<UploadSink>(*this, std::move(find_object));
}

bool Upload::succeeds(const std::function<bool()>& copy) try {
  return copy();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::io) throw;
  return false;
}

void Upload::post(size_t number) {
  Part& part = parts_[number];
  std::unique_lock lock(mutex_);
  part.is_posted = true;
  const auto bytes = std::make_shared<const std::string>(std::move(part.bytes));
  lock.unlock();
  outbox_.post(bytes->size(), [this, number, bytes] { send_part(number, *bytes); });
}

Uploads::~Uploads() {
  outbox_.stop();
  const ContextScope tidying(Context::for_tidying_up());
  for (const std::unique_ptr<Upload>& upload : uploads_) {
    if (!upload->abort()) break;
  }
}

Upload& Uploads::add(NewObject object) {
  object.mark = mark_stem_ + unique_word();
  object.pieces_prefix = pieces_beside(destination_).prefix();
  const std::scoped_lock lock(mutex_);
  return *uploads_.emplace_back(destination_.bucket.start_upload(std::move(object), outbox_));
}

}  // namespace ckavg::objects
