// A bucket can make one object appear in one step, but not several. So a folder is replaced thus:
//
//   1. Every file is uploaded to a staging folder inside the destination, and none is completed.
//   2. Under a lease, the destination is compared with what the caller saw.
//   3. The staged files are completed. The server now holds both outputs whole.
//   4. The old files are deleted, from the last turn to the first. The file of turn 0 is the
//      folder's record, and is left for step 5 to overwrite: without a record, the next command
//      could not tell ckavg's files from the user's.
//   5. The server copies the new files into place, from the first turn to the last.
//   6. The staging folder is deleted.
//
// The files that loaders start from have the last turn. So at any moment the destination holds
// files of one output only, and if it has an entry file, it has all that the entry file refers to.
//
// The copies of step 5 must begin after step 4, because AWS does not complete an upload whose key
// was deleted after the upload began. Where there is nothing to replace, the files are uploaded to
// their own keys, and step 5 only completes them.
//
// Staged files are completed only under the lease. Any that the lease's holder finds were thus left
// by an earlier holder, and can go as soon as the server has a newer output whole.

#include <algorithm>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/parallel.h"
#include "store/files.h"
#include "store/s3/lease.h"
#include "store/s3/s3_draft.h"
#include "store/s3/upload.h"

namespace ckavg::s3 {
namespace {

class S3FolderDraft final : public Draft {
 public:
  S3FolderDraft(Place destination, DraftHooks hooks)
      : place_(std::move(destination)),
        staging_{place_.bucket, place_.key_of(fmt::format("{}{}{}", kStagingStem, kStagingVersion,
                                                          unique_word()))},
        hooks_(std::move(hooks)),
        uploads_to_staging_(place_.examine().kind != Status::Kind::absent),
        uploads_(place_.bucket) {}

  std::unique_ptr<Sink> create(const std::string& name, uint64_t size) override {
    File& file = add(name, size);
    return file.upload != nullptr ? file.upload->sink() : memory_sink(file.bytes, size);
  }

  void adopt(const std::string& name, const Location& original) override {
    const SourcePtr source = open_input(original);
    File& file = add(name, source->size());
    if (file.upload == nullptr) {
      file.bytes.resize(file.size);
      source->read(0, file.bytes);
    } else {
      const Place from = hooks_.place_of(original);
      file.upload->copy_from(from.bucket, from.key, source->version());
    }
  }

  bool commit(const Snapshot& seen, const std::vector<std::string>& kept) override {
    uploads_.drain();
    const std::shared_ptr<void> on_exit(nullptr, [&](void* /*none*/) { hooks_.changed(); });
    const Lock lease = take_lease(place_.bucket, place_.key_of(kPublishingLease), check_stop);
    const Survey found = place_.survey();
    if (!is_as_seen(found.files, seen, kept)) return false;
    check_stop();
    old_ = seen;
    for (const std::string& name : kept) old_.erase(name);
    const bool has_large_files =
        std::ranges::any_of(files_, [](const auto& item) { return item.second.size > kSmallFile; });
    if (old_.empty() && !(has_large_files && uploads_to_staging_)) {
      publish_directly();
      discard_staged(place_, found.staged);
    } else if (has_large_files && !uploads_to_staging_) {
      fail(ErrorKind::io,
           "another program wrote {} while the output was being uploaded, and it is left as it is. "
           "To replace it, run the command again",
           quote(place_.url()));
    } else {
      stage();
      discard_staged(place_, found.staged);
      replace();
      discard_staged(staging_, files_);
    }
    return true;
  }

 private:
  struct File {
    uint64_t size = 0;
    std::vector<char> bytes;   // Of a small file.
    Upload* upload = nullptr;  // Of a large file: first to staging, if any, and then into place.
    std::optional<Version> staged;
    std::optional<Version> placed;
  };

  enum class Order : uint8_t { forwards, backwards };

  File& add(const std::string& name, uint64_t size) {
    const std::scoped_lock lock(mutex_);
    File& file = files_[name];
    file.size = size;
    if (size > kSmallFile) {
      file.upload = &uploads_.add((uploads_to_staging_ ? staging_ : place_).key_of(name), size, 0);
    }
    return file;
  }

  [[nodiscard]] int turn(const std::string& name) const {
    const bool is_staged = name.starts_with(kStagingStem);
    return turn_of ? turn_of(is_staged ? name.substr(name.find('/') + 1) : name) : 1;
  }

  // Files of one turn are dealt with side by side. An interrupt does not stop this, since stopping
  // could only leave less than finishing does.
  template <typename Files>
  void in_turns(const Files& files, Order order,
                const std::function<void(const std::string&)>& action) const {
    std::map<int, std::vector<std::string>> turns;
    for (const auto& [name, unused] : files) {
      turns[order == Order::forwards ? turn(name) : -turn(name)].push_back(name);
    }
    const Context uninterrupted = {.buffer = current_context().buffer,
                                   .is_tidying_up = current_context().is_tidying_up};
    const ContextScope waiting(uninterrupted);
    for (const auto& [number, names] : turns) {
      parallel_for(names.size(), thread_count(16), [&](uint64_t i, unsigned /*thread*/) {
        const ContextScope working(uninterrupted);
        action(names[i]);
      });
    }
  }

  [[noreturn]] static void fail_as_disturbed(const Place& folder, const std::string& name) {
    fail(ErrorKind::io, "another program wrote {} while the output was being published",
         quote(folder.bucket.url_of(folder.key_of(name))));
  }

  // Makes a file appear in `folder`, in the place of `seen`.
  Version write(const Place& folder, const std::string& name, const std::optional<Version>& seen) {
    const File& file = files_.at(name);
    Upload* upload = file.upload;
    if (upload == nullptr) {
      upload = &uploads_.add(folder.key_of(name), file.size, kSmallFile);
      upload->write(0, {file.bytes.data(), file.bytes.size()});
    }
    const std::optional<Version> version = upload->publish(seen);
    if (!version) fail_as_disturbed(folder, name);
    return *version;
  }

  void place_files() {
    in_turns(files_, Order::forwards, [&](const std::string& name) {
      const auto old = is_overwritten(name) ? std::optional(old_.at(name)) : std::nullopt;
      files_.at(name).placed = write(place_, name, old);
    });
  }

  [[nodiscard]] bool is_overwritten(const std::string& name) const {
    return turn(name) == 0 && old_.contains(name) && files_.contains(name);
  }

  void publish_directly() {
    try {
      place_files();
    } catch (const Error&) {
      tidy(files_, [&](const std::string& name) {
        const std::optional<Version>& placed = files_.at(name).placed;
        if (placed) static_cast<void>(place_.bucket.erase(place_.key_of(name), *placed));
      });
      throw;
    }
  }

  void stage() {
    try {
      in_turns(files_, Order::forwards, [&](const std::string& name) {
        files_.at(name).staged = write(staging_, name, std::nullopt);
      });
      check_stop();
    } catch (const Error&) {
      discard_staged(staging_, files_);
      throw;
    }
  }

  void replace() {
    const ContextScope to_the_end({.buffer = current_context().buffer});
    try {
      in_turns(old_, Order::backwards, [&](const std::string& name) {
        if (is_overwritten(name) || place_.bucket.erase(place_.key_of(name), old_.at(name))) return;
        fail_as_disturbed(place_, name);
      });
      for (auto& [name, file] : files_) {
        if (file.upload == nullptr) continue;
        file.upload = &uploads_.add(place_.key_of(name), file.size, 0);
        file.upload->copy_from(place_.bucket, staging_.key_of(name), file.staged.value());
      }
      uploads_.drain();
      place_files();
    } catch (const Error& error) {
      throw Error(error.kind(),
                  fmt::format("{}\n  The new output is whole in {}. Run the command again, or copy "
                              "it from there",
                              error.what(), shell_word(staging_.url())),
                  error.cause());
    }
  }

  // A failure to tidy up leaves what a kill would have left, and the next commit deals with that.
  template <typename Files>
  void tidy(const Files& files, const std::function<void(const std::string&)>& action) const {
    const ContextScope tidying(Context::for_tidying_up());
    try {
      in_turns(files, Order::backwards, action);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  template <typename Files>
  void discard_staged(const Place& folder, const Files& files) const {
    tidy(files, [&](const std::string& name) { folder.bucket.discard(folder.key_of(name)); });
  }

  Place place_;
  Place staging_;
  DraftHooks hooks_;
  bool uploads_to_staging_;
  std::mutex mutex_;
  std::map<std::string, File> files_;
  Snapshot old_;  // The files that the present commit replaces.
  Uploads uploads_;
};

}  // namespace

std::unique_ptr<Draft> begin_folder(Place destination, DraftHooks hooks) {
  return std::make_unique<S3FolderDraft>(std::move(destination), std::move(hooks));
}

}  // namespace ckavg::s3
