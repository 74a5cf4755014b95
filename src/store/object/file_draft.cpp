// A draft of a single file is one upload. The request that publishes it is conditional on the
// version that the caller saw, so the old file is replaced atomically or not at all.

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"
#include "store/object/drafts.h"
#include "store/object/upload.h"

namespace ckavg::objects {
namespace {

class BucketFileDraft final : public Draft {
 public:
  BucketFileDraft(Place destination, DraftHooks hooks)
      : place_(std::move(destination)), hooks_(std::move(hooks)), uploads_(place_) {}

  std::unique_ptr<Sink> create(const std::string& /*name*/, uint64_t size) override {
    upload_ = &uploads_.add({.key = place_.key, .size = size, .most_held = Upload::kPartSize});
    return upload_->sink(hooks_.find_object);
  }

  void adopt(const std::string& /*name*/, const Location& file) override {
    const SourcePtr source = open_input(file);
    upload_ = &uploads_.add({.key = place_.key, .size = source->size(), .most_held = kSmallFile});
    if (source->size() <= kSmallFile) {
      upload_->write(0, source->read(0, source->size()));
    } else {
      const Place from = hooks_.place_of(file);
      upload_->copy_from({&from.bucket, from.key, source->version()});
    }
  }

  bool commit(const Snapshot& seen, const std::vector<std::string>& kept) override {
    uploads_.drain();
    const std::shared_ptr<void> on_exit(nullptr, [&](void* /*none*/) { hooks_.changed(); });
    if (!is_as_seen(place_.snapshot(), seen, kept)) return false;
    check_stop();
    // Ignore interrupts from here on. An interrupted request may still take effect, and the caller
    // must know whether it did.
    const ContextScope to_the_end({.buffer = current_context().buffer});
    const auto old = seen.contains("") ? std::optional(seen.at("")) : std::nullopt;
    if (!upload_->publish(old, hooks_.guard)) {
      if (!upload_->is_overtaken()) return false;
      fail(ErrorKind::io,
           "another program wrote or deleted {} during the upload, so the server will not complete "
           "the upload. Run the command again",
           quote(place_.url()));
    }
    // Delete a folder of the same name only after the new file is complete. Any file of that folder
    // that has changed meanwhile stays.
    for (const auto& [name, version] : seen) {
      if (name.empty()) continue;
      static_cast<void>(place_.bucket.erase(place_.key_of(name), version, hooks_.guard));
    }
    return true;
  }

 private:
  Place place_;
  DraftHooks hooks_;
  Uploads uploads_;
  Upload* upload_ = nullptr;
};

}  // namespace

std::unique_ptr<Draft> begin_file(Place destination, DraftHooks hooks) {
  return std::make_unique<BucketFileDraft>(std::move(destination), std::move(hooks));
}

}  // namespace ckavg::objects
