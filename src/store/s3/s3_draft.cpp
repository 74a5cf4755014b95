// A bucket can make one object appear in one step, but not several. So a folder is published thus:
//
//   1. Every file is uploaded, and none is completed. Up to here a failure changes nothing.
//   2. Under a lease, the folder is compared with what the caller saw.
//   3. The old files are deleted, from the last turn to the first.
//   4. The new files are completed, from the first turn to the last, each only if its key is free.
//
// The files that loaders start from have the last turn. So at any moment the folder holds files of
// one output only, and if it has an entry file, it has all that this refers to.

#include "store/s3/s3_draft.h"

#include <algorithm>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/parallel.h"
#include "store/files.h"
#include "store/s3/lease.h"
#include "store/s3/upload.h"

namespace ckavg::s3 {
namespace {

// A folder may have thousands of files, so only configs and the like wait in memory.
constexpr uint64_t kMostHeldOfAFolder = uint64_t{32} << 10U;

class UploadSink final : public Sink {
 public:
  explicit UploadSink(Upload& upload) : upload_(upload) {}
  void write(uint64_t offset, std::string_view bytes) override { upload_.write(offset, bytes); }
  void finish() override { upload_.finish(); }

 private:
  Upload& upload_;
};

class S3Draft final : public Draft {
 public:
  S3Draft(Place destination, Form form, std::function<Place(const Location&)> place_of,
          std::function<void()> changed)
      : place_(std::move(destination)),
        most_held_(form == Form::file ? Upload::kPartSize : kMostHeldOfAFolder),
        place_of_(std::move(place_of)),
        changed_(std::move(changed)) {}

  ~S3Draft() override {
    outbox_.stop();
    const ContextScope tidying(Context::for_tidying_up());
    for (auto& [name, upload] : uploads_) {
      if (!upload.abort()) break;
    }
  }

  std::unique_ptr<Sink> create(const std::string& name, uint64_t size) override {
    return std::make_unique<UploadSink>(add(name, size, most_held_));
  }

  void adopt(const std::string& name, const Location& file) override {
    const SourcePtr source = open_input(file);
    Upload& upload = add(name, source->size(), kMostHeldOfAFolder);
    if (source->size() <= kMostHeldOfAFolder) {
      upload.write(0, source->read(0, source->size()));
    } else {
      const Place from = place_of_(file);
      upload.copy_from(from.bucket, from.key, source->version());
    }
  }

  bool commit(const Snapshot& seen, const std::vector<std::string>& kept) override {
    outbox_.drain();
    const std::shared_ptr<void> on_exit(nullptr, [&](void* /*none*/) { changed_(); });
    const bool is_file = uploads_.contains("");
    const Lock lease =
        is_file ? nullptr : take_lease(place_.bucket, place_.key_of(kPublishingLease), check_stop);
    if (!is_as_seen(place_.snapshot(), seen, kept)) return false;
    check_stop();
    const ContextScope to_the_end({});  // Stopping now could only leave less than finishing does.
    if (is_file && (seen.empty() || seen.contains(""))) {
      const auto old = seen.empty() ? std::nullopt : std::optional(seen.at(""));
      return uploads_.at("").publish(old).has_value();
    }
    Snapshot old = seen;
    for (const std::string& name : kept) old.erase(name);
    replace(old);
    return true;
  }

 private:
  Upload& add(const std::string& name, uint64_t size, uint64_t most_held) {
    const std::scoped_lock lock(mutex_);
    return uploads_.try_emplace(name, place_.bucket, place_.key_of(name), size, most_held, outbox_)
        .first->second;
  }

  // Files of one turn are dealt with side by side.
  template <typename Files>
  void in_turns(const Files& files, bool is_backwards,
                const std::function<void(const std::string&)>& action) const {
    std::map<int, std::vector<std::string>> turns;
    for (const auto& [name, unused] : files) {
      turns[(turn_of ? turn_of(name) : 0) * (is_backwards ? -1 : 1)].push_back(name);
    }
    for (const auto& [turn, names] : turns) {
      parallel_for(names.size(), thread_count(16), [&](uint64_t i, unsigned /*thread*/) {
        const ContextScope to_the_end({.is_tidying_up = is_undoing_});
        action(names[i]);
      });
    }
  }

  [[noreturn]] void fail_as_disturbed(const std::string& name) const {
    fail(ErrorKind::io, "another program wrote {} while the output was being published",
         quote(place_.bucket.url_of(place_.key_of(name))));
  }

  void replace(const Snapshot& old) {
    Snapshot published;
    std::atomic<bool> has_deleted = false;
    try {
      in_turns(old, true, [&](const std::string& name) {
        if (!place_.bucket.erase(place_.key_of(name), old.at(name))) fail_as_disturbed(name);
        has_deleted = true;
      });
      in_turns(uploads_, false, [&](const std::string& name) {
        const std::optional<Version> version = uploads_.at(name).publish(std::nullopt);
        if (!version) fail_as_disturbed(name);
        const std::scoped_lock lock(mutex_);
        published[name] = *version;
      });
    } catch (const Error& error) {
      withdraw(published);
      if (!has_deleted) throw;
      throw Error(error.kind(),
                  fmt::format("{}\n  The earlier output is gone by now. Run the command again",
                              error.what()),
                  error.cause());
    }
  }

  void withdraw(const Snapshot& published) {
    is_undoing_ = true;
    try {
      in_turns(published, true, [&](const std::string& name) {
        static_cast<void>(place_.bucket.erase(place_.key_of(name), published.at(name)));
      });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it leaves what a kill would have.
    }
  }

  Place place_;
  uint64_t most_held_;
  std::function<Place(const Location&)> place_of_;
  std::function<void()> changed_;
  bool is_undoing_ = false;
  std::mutex mutex_;
  std::map<std::string, Upload> uploads_;
  Outbox outbox_;
};

}  // namespace

std::unique_ptr<Draft> begin_draft(Place destination, Form form,
                                   std::function<Place(const Location&)> place_of,
                                   std::function<void()> changed) {
  return std::make_unique<S3Draft>(std::move(destination), form, std::move(place_of),
                                   std::move(changed));
}

}  // namespace ckavg::s3
