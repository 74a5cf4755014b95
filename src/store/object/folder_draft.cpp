// A bucket can publish one object atomically, but not several. So a folder is replaced in the steps
// below. A lease is a lock that expires (lease.h). A file's turn is its rank in the order of
// publishing (`Draft::turn_of`). The record is the provenance file, which lists what ckavg wrote.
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
// The entry files, which loaders open first, have the last turn. So at any moment the destination
// holds files of one output only, and an entry file is never there without all the files that it
// refers to.
//
// The copies of step 5 must begin after step 4, because AWS does not complete an upload whose key
// was deleted after the upload began. Where there is nothing to replace, the files are uploaded to
// their own keys, and step 5 only completes them.
//
// Staged files are completed only under the lease. So any staged files that the lease's holder
// finds were left by an earlier holder, and can be deleted as soon as a newer output is complete on
// the server.
//
// A writer can lose its lease at any moment, so it confirms the lease before each request that
// changes the destination. A request may still arrive late, when a successor already holds the
// lease:
//
//   - A late deletion or overwrite is conditional on an old file's version. The successor may
//     write equal bytes, which in S3 have the same ETag, so the successor asks for a version
//     unlike the old one (`NewObject::unlike`).
//   - A late new file carries its writer's mark (`MarkedVersion`). The successor deletes such
//     files after writing its own record. A file that arrives even later is deleted by its writer,
//     who finds the successor's record.

#include <algorithm>
#include <set>

#include "base/checksum.h"
#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/parallel.h"
#include "store/files.h"
#include "store/object/drafts.h"
#include "store/object/lease.h"
#include "store/object/upload.h"

namespace ckavg::objects {
namespace {

class BucketFolderDraft final : public Draft {
 public:
  BucketFolderDraft(Place destination, DraftHooks hooks)
      : place_(std::move(destination)),
        staging_{place_.bucket, place_.key_of(fmt::format("{}{}{}", kStagingStem, kStagingVersion,
                                                          unique_word()))},
        hooks_(std::move(hooks)),
        uploads_to_staging_(place_.examine().kind != Status::Kind::absent),
        folder_mark_(fmt::format("v1-{:08x}-", checksum(Crc::crc32c, place_.key))),
        own_mark_(folder_mark_ + unique_word() + '-'),
        uploads_(place_, own_mark_) {}

  std::unique_ptr<Sink> create(const std::string& name, uint64_t size) override {
    File& file = add(name, size);
    return file.upload != nullptr ? file.upload->sink(hooks_.find_object)
                                  : memory_sink(file.bytes, size);
  }

  void adopt(const std::string& name, const Location& original) override {
    const SourcePtr source = open_input(original);
    File& file = add(name, source->size());
    if (file.upload == nullptr) {
      file.bytes.resize(file.size);
      source->read(0, file.bytes);
    } else {
      const Place from = hooks_.place_of(original);
      file.upload->copy_from({&from.bucket, from.key, source->version()});
    }
  }

  bool commit(const Snapshot& seen, const std::vector<std::string>& kept) override {
    uploads_.drain();
    const std::shared_ptr<void> on_exit(nullptr, [&](void* /*none*/) {
      lease_.reset();
      hooks_.changed();
    });
    lease_.emplace(place_.bucket, place_.key_of(kPublishingLease), check_stop);
    const PlaceContents found = place_.survey();
    expects_late_requests_ |= lease_->is_taken_over() || !found.staged.empty();
    if (!is_as_seen(found.files, seen, kept)) return false;
    check_stop();
    old_ = seen;
    kept_ = {kept.begin(), kept.end()};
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
    std::vector<char> bytes;  // Only for a small file.
    // Only for a large file: the upload to staging, if any, and later the copy into place.
    Upload* upload = nullptr;
    std::optional<Version> staged;
  };

  enum class Order : uint8_t { forwards, backwards };

  File& add(const std::string& name, uint64_t size) {
    const std::scoped_lock lock(mutex_);
    File& file = files_[name];
    file.size = size;
    if (size > kSmallFile) {
      const Place& folder = uploads_to_staging_ ? staging_ : place_;
      file.upload = &uploads_.add({.key = folder.key_of(name), .size = size});
    }
    return file;
  }

  [[nodiscard]] int turn(const std::string& name) const {
    const bool is_staged = name.starts_with(kStagingStem);
    return turn_of ? turn_of(is_staged ? name.substr(name.find('/') + 1) : name) : 1;
  }

  // Calls `action` for each file, turn by turn, and in parallel within a turn. Ignores interrupts,
  // since stopping halfway could only leave a worse state than finishing.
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

  [[noreturn]] static void fail_as_concurrent_write(const Place& folder, const std::string& name) {
    fail(ErrorKind::io, "another program wrote {} while the output was being published",
         quote(folder.bucket.url_of(folder.key_of(name))));
  }

  [[nodiscard]] bool is_overwritten(const std::string& name) const {
    return turn(name) == 0 && old_.contains(name) && files_.contains(name);
  }

  [[nodiscard]] bool is_of_earlier_holder(const MarkedVersion& object) const {
    return object.mark.starts_with(folder_mark_) && !object.mark.starts_with(own_mark_);
  }

  // Returns the old file's version, if a late request may still be conditional on that version.
  [[nodiscard]] std::optional<Version> version_to_avoid(const std::string& name) const {
    if (!expects_late_requests_ || !old_.contains(name)) return std::nullopt;
    return old_.at(name);
  }

  Upload& upload_small(const Place& folder, const std::string& name,
                       std::optional<Version> unlike) {
    const File& file = files_.at(name);
    Upload& upload = uploads_.add({.key = folder.key_of(name),
                                   .size = file.size,
                                   .most_held = kSmallFile,
                                   .unlike = std::move(unlike)});
    upload.write(0, {file.bytes.data(), file.bytes.size()});
    upload.finish();
    if (!upload.is_held()) uploads_.drain();
    return upload;
  }

  void start_copy(const std::string& name) {
    File& file = files_.at(name);
    file.upload = &uploads_.add(
        {.key = place_.key_of(name), .size = file.size, .unlike = version_to_avoid(name)});
    file.upload->copy_from({&place_.bucket, staging_.key_of(name), file.staged.value()});
  }

  // Publishes one file in the destination. Overwrites only the old record, or a late file of an
  // earlier holder of the lease. Throws if any other file has the name.
  void place(const std::string& name) {
    constexpr int kMostTries = 4;
    const File& file = files_.at(name);
    auto seen = is_overwritten(name) ? std::optional(old_.at(name)) : std::nullopt;
    for (int tries = 0; tries < kMostTries; ++tries) {
      Upload& upload = file.upload != nullptr ? *file.upload
                                              : upload_small(place_, name, version_to_avoid(name));
      if (upload.publish(seen, guard_)) return;
      const std::optional<MarkedVersion> there = place_.bucket.head(place_.key_of(name));
      if (there && !is_of_earlier_holder(*there)) break;
      seen = there ? std::optional(there->version) : std::nullopt;
      if (file.upload == nullptr || !upload.is_overtaken()) continue;
      if (!file.staged) break;
      start_copy(name);
      uploads_.drain();
    }
    fail_as_concurrent_write(place_, name);
  }

  void place_files() {
    in_turns(files_, Order::forwards, [&](const std::string& name) {
      if (turn(name) == 0) place(name);
    });
    if (expects_late_requests_) delete_late_files();
    in_turns(files_, Order::forwards, [&](const std::string& name) {
      if (turn(name) != 0) place(name);
    });
  }

  void delete_late_files() {
    in_turns(place_.snapshot(), Order::backwards, [&](const std::string& name) {
      if (kept_.contains(name) || files_.contains(name)) return;
      const std::optional<MarkedVersion> there = place_.bucket.head(place_.key_of(name));
      if (!there || !is_of_earlier_holder(*there)) return;
      static_cast<void>(place_.bucket.erase(place_.key_of(name), there->version, guard_));
    });
  }

  // Returns the file's version if this draft wrote it. A successor may have written equal bytes, so
  // only the upload's mark (see MarkedVersion) shows that a file is ours.
  [[nodiscard]] std::optional<Version> own_version(const std::string& name) const {
    const std::optional<MarkedVersion> there = place_.bucket.head(place_.key_of(name));
    if (!there || !there->mark.starts_with(own_mark_)) return std::nullopt;
    return there->version;
  }

  void withdraw(const std::string& name, const Guard& guard) const {
    const std::optional<Version> own = own_version(name);
    if (own) static_cast<void>(place_.bucket.erase(place_.key_of(name), *own, guard));
  }

  // If the lease turns out to be lost, removes our files from the successor's output and throws.
  void throw_if_lease_lost() {
    const ContextScope tidying(Context::for_tidying_up());
    try {
      lease_->confirm();
    } catch (const Error&) {
      if (!lease_->is_lost()) return;
      // While our record is in place, our files count as an earlier output, which the successor
      // replaces.
      std::atomic<bool> has_own_record = false;
      const bool is_known = tidy(files_, [&](const std::string& name) {
        if (turn(name) == 0 && own_version(name)) has_own_record = true;
      });
      if (is_known && !has_own_record) {
        tidy(files_, [&](const std::string& name) { withdraw(name, {}); });
      }
      throw;
    }
  }

  void publish_directly() {
    const ContextScope to_the_end({.buffer = current_context().buffer});
    try {
      place_files();
    } catch (const Error& error) {
      throw_if_lease_lost();
      // A write that got no response may still take effect later, and its file then needs the
      // record beside it.
      const bool keeps_record = error.cause() == Cause::transient;
      tidy(files_, [&](const std::string& name) {
        if (turn(name) != 0 || !keeps_record) withdraw(name, guard_);
      });
      throw;
    }
    throw_if_lease_lost();
  }

  void stage() {
    try {
      in_turns(files_, Order::forwards, [&](const std::string& name) {
        File& file = files_.at(name);
        Upload& upload =
            file.upload != nullptr ? *file.upload : upload_small(staging_, name, std::nullopt);
        file.staged = upload.publish(std::nullopt, {});
        if (!file.staged) fail_as_concurrent_write(staging_, name);
      });
      // Still holding the lease proves that the staged files that `commit` found are not a
      // successor's, and that no successor has deleted ours.
      guard_();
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
        if (is_overwritten(name)) return;
        if (!place_.bucket.erase(place_.key_of(name), old_.at(name), guard_)) {
          fail_as_concurrent_write(place_, name);
        }
      });
      for (const auto& [name, file] : files_) {
        if (file.upload != nullptr) start_copy(name);
      }
      uploads_.drain();
      place_files();
    } catch (const Error& error) {
      throw_if_lease_lost();
      throw Error(error.kind(),
                  fmt::format("{}\n  The new output is whole in {}. Run the command again, or copy "
                              "it from there",
                              error.what(), shell_word(staging_.url())),
                  error.cause());
    }
    throw_if_lease_lost();
  }

  // Runs a cleanup `action` on each file, and returns false on failure. A failure leaves the same
  // state as a kill would, which the next commit deals with.
  template <typename Files>
  bool tidy(const Files& files, const std::function<void(const std::string&)>& action) const {
    const ContextScope tidying(Context::for_tidying_up());
    try {
      in_turns(files, Order::backwards, action);
      return true;
    } catch (const Error&) {
      return false;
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
  std::string folder_mark_;  // The prefix of the marks of all writers of this folder.
  std::string own_mark_;     // The prefix of this draft's marks.
  bool expects_late_requests_ = false;
  const Guard guard_ = [this] {
    hooks_.guard();
    lease_->confirm();
  };

  // These three belong to the commit in progress.
  std::optional<Lease> lease_;
  Snapshot old_;
  std::set<std::string> kept_;

  Uploads uploads_;
};

}  // namespace

std::unique_ptr<Draft> begin_folder(Place destination, DraftHooks hooks) {
  return std::make_unique<BucketFolderDraft>(std::move(destination), std::move(hooks));
}

}  // namespace ckavg::objects
