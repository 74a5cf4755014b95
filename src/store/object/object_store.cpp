#include "store/object/object_store.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"
#include "store/object/drafts.h"
#include "store/object/lease.h"
#include "store/object/pieces.h"

namespace ckavg::objects {
namespace {

using Children = std::map<std::string, Status>;

Children children_in(const Place& folder, const Listing& listing) {
  Children children;
  for (const std::string& name : listing.folders) {
    if (is_file_name(name))
      children[name] = Place{folder.bucket, folder.prefix() + name}.as_folder();
  }
  for (const auto& [name, version] : listing.objects) {
    if (!is_file_name(name) || (version.size == 0 && children.contains(name))) continue;
    children[name] = Place{folder.bucket, folder.prefix() + name}.as_file(version);
  }
  return children;
}

// Removes what remains of a folder whose files were deleted. A folder outlives its files if a tool
// has left a marker object for it, or if the server keeps real folders, as SeaweedFS does. Deleting
// "FOLDER/" removes either kind, and never a file below it.
void delete_markers(const Place& folder, const Snapshot& deleted) {
  if (folder.key.empty()) return;
  const Listing siblings = folder.bucket.list(folder.parent().prefix(), Depth::first_page);
  if (std::ranges::count(siblings.folders, Location(folder.key).filename().native()) == 0) return;
  std::set<std::string, std::greater<>> deepest_first = {folder.prefix()};
  for (const auto& [name, version] : deleted) {
    for (size_t end = 0; (end = name.find('/', end)) != std::string::npos;) {
      deepest_first.insert(folder.key_of(name.substr(0, ++end)));
    }
  }
  try {
    for (const std::string& key : deepest_first) folder.bucket.discard(key);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a file has been added meanwhile.
  }
}

// Recognising a checkpoint checks dozens of names, and one listing of their folder answers for them
// all. So `stat` and `list` use a cache, which is cleared when this process writes or learns that
// something changed.
class ObjectStore final : public Store {
 public:
  explicit ObjectStore(Service service) : service_(std::move(service)) {}

  [[nodiscard]] bool is_remote() const override { return true; }

  Status stat(const Location& location) override {
    if (http::path_of(location).empty()) return {};
    const Place place = place_of(location);
    if (const std::optional<Status> known = cached_status(place)) return *known;
    const uint64_t era = era_;
    if (!place.key.empty()) cache_listing(place.parent());
    if (const std::optional<Status> known = cached_status(place)) return *known;
    const Status status = place.examine();
    const std::scoped_lock lock(mutex_);
    if (era == era_) statuses_[place.url()] = status;
    return status;
  }

  std::vector<Listed> list(const Location& folder) override {
    const Place place = place_of(folder);
    std::shared_ptr<const Children> children = listing_of(place).value_or(nullptr);
    if (!children) children = fetch_listing(place, Depth::children);
    std::vector<Listed> listed;
    for (const auto& [name, status] : *children) {
      listed.push_back({.name = name, .is_folder = status.kind == Status::Kind::folder});
    }
    return listed;
  }

  Snapshot snapshot(const Location& location) override {
    const Place place = place_of(location);
    Snapshot files = place.snapshot();
    drop_stale_cache(place, files.empty()        ? Status()
                            : files.contains("") ? place.as_file(files.at(""))
                                                 : place.as_folder());
    return files;
  }

  // The server keeps reporting the upload of a killed writer, so an upload counts only while its
  // key has no object.
  std::vector<std::string> uploads_in_progress(const Location& folder) override {
    const Place place = place_of(folder);
    std::vector<std::string> names;
    for (const std::string& key : place.bucket.uploads_in_progress(place.prefix())) {
      if (!key.starts_with(place.prefix())) continue;
      const std::string name = key.substr(place.prefix().size());
      if (is_file_name(name) && !place.bucket.head(key)) names.push_back(name);
    }
    return names;
  }

  bool heeds_conditions(const Location& location) override {
    return place_of(location).bucket.conditions() != Bucket::Conditions::ignored;
  }

  SourcePtr open(const Location& file) override {
    const Place place = place_of(file);
    if (place.key.empty()) {
      place.bucket.list("", Depth::first_object);  // Throws if the bucket does not exist.
      fail(ErrorKind::io, "cannot read {}: it is a bucket", quote(file.native()));
    }
    SourcePtr source = place.bucket.open(place.key, file);
    drop_stale_cache(place, place.as_file(source->version()));
    return source;
  }

  Location absolute(const Location& location) override { return http::normal_url(location); }
  Location resolve(const Location& location) override { return http::normal_url(location); }

  // Detects a missing bucket and wrong credentials. Only a write could show whether the credentials
  // permit writing.
  void check_writable(const Location& destination, Form /*form*/) override {
    const Place place = place_of(destination);
    if (!place.bucket.has_had_success()) place.bucket.list(place.prefix(), Depth::first_object);
  }

  // Deletes only abandoned pieces (see pieces.h). In S3 a killed upload leaves only invisible
  // parts, and nothing says whose they are. A staging folder may be the only complete copy of an
  // output, so it stays until a commit has made another.
  void recover(const Location& destination) override {
    const Place pieces = pieces_beside(place_of(destination));
    if (!pieces.bucket.uploads_pieces()) return;
    try {
      delete_abandoned(pieces, pieces.bucket.list(pieces.prefix(), Depth::all_below).objects);
    } catch (const Error& error) {
      // If the bucket is missing or denies access, a later request will give a clearer error.
      if (is_no_fault_of_the_file(error)) throw;
    }
  }

  std::unique_ptr<Draft> begin(const Location& destination, Form form, bool /*durable*/) override {
    const Place place = place_of(destination);
    DraftHooks hooks = {.place_of = std::bind_front(&ObjectStore::place_of, this),
                        .find_object = std::bind_front(&ObjectStore::find_object, this),
                        .changed = [this] { refresh(); },
                        .guard = guard_over(place)};
    return (form == Form::file ? begin_file : begin_folder)(place, std::move(hooks));
  }

  bool remove(const Location& location, const Snapshot& seen) override {
    const Place place = place_of(location);
    const PlaceContents found = place.survey();
    const Snapshot& now = found.files;
    if (!now.empty() && now != seen) return false;
    check_stop();
    const ContextScope to_the_end({});
    const std::shared_ptr<void> on_exit(nullptr, [this](void* /*none*/) { refresh(); });
    const Guard guard = guard_over(place);
    const bool is_gone = std::ranges::all_of(now, [&](const auto& file) {
      return place.bucket.erase(place.key_of(file.first), file.second, guard);
    });
    if (is_gone && !found.staged.empty()) {
      // While we hold the lease, the staged files cannot belong to a commit in progress.
      const Lease lease(place.bucket, place.key_of(kPublishingLease), check_stop);
      for (const auto& [name, version] : found.staged) place.bucket.discard(place.key_of(name));
    }
    delete_abandoned(place, found.pieces);
    if (is_gone && !now.empty() && !now.contains("")) delete_markers(place, now);
    return is_gone;
  }

  // Deletes the original only once the copy is complete, and only if the original has not changed.
  bool move(const Location& from, const Location& to) override {
    const Snapshot files = snapshot(from);
    if (files.empty()) return false;
    const std::unique_ptr<Draft> copy =
        begin(to, files.contains("") ? Form::file : Form::folder, true);
    for (const auto& [name, version] : files) copy->adopt(name, file_in(from, name));
    return copy->commit({}, {}) && remove(from, files);
  }

  Lock lock(const Location& file, bool /*durable*/, const std::function<void()>& waiting) override {
    const Place place = place_of(file);
    auto lease = std::make_shared<Lease>(place.bucket, place.key, waiting);
    refresh();  // The lock's previous holder has probably changed something.
    const std::scoped_lock lock(mutex_);
    std::erase_if(leases_, [](const auto& item) { return item.second.expired(); });
    leases_.emplace_back(place.parent().url() + '/', lease);
    return lease;
  }

  void refresh() override {
    const std::scoped_lock lock(mutex_);
    ++era_;
    listings_.clear();
    statuses_.clear();
  }

 private:
  // Returns the service's environment variables and their values, as one string.
  [[nodiscard]] std::string configuration() const {
    std::string text;
    for (char* const* entry = environ; *entry != nullptr; ++entry) {
      for (const std::string& start : service_.variables) {
        if (std::string_view(*entry).starts_with(start)) text.append(*entry).push_back('\0');
      }
    }
    return text;
  }

  Place place_of(const Location& location) {
    const std::string path = http::path_of(location);
    const size_t slash = path.find('/');
    const std::string name = path.substr(0, slash);
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<Bucket>& bucket = buckets_[{configuration(), name}];
    if (!bucket) bucket = service_.connect(name);
    return {*bucket, slash == std::string::npos ? "" : path.substr(slash + 1)};
  }

  std::optional<CopySource> find_object(const Source& source) {
    if (!http::is_remote_file(source) || &store_of(source.label()) != this) return std::nullopt;
    const Place place = place_of(source.label());
    return CopySource{&place.bucket, place.key, source.version()};
  }

  // Returns a guard that throws once a lock over `place` is lost. A lock covers the folder that
  // holds it, and this process must not write in that folder after losing the lock.
  Guard guard_over(const Place& place) {
    std::vector<std::weak_ptr<Lease>> held;
    const std::scoped_lock lock(mutex_);
    for (const auto& [folder, lease] : leases_) {
      if (place.url().starts_with(folder)) held.push_back(lease);
    }
    return [held] {
      for (const std::weak_ptr<Lease>& each : held) {
        if (const std::shared_ptr<Lease> lease = each.lock()) lease->check();
      }
    };
  }

  // Returns the cached listing of `folder`: nullopt if none was tried, and a null pointer if the
  // folder is too large or may not be listed.
  std::optional<std::shared_ptr<const Children>> listing_of(const Place& folder) {
    const std::scoped_lock lock(mutex_);
    const auto found = listings_.find(folder.url());
    return found == listings_.end() ? std::nullopt : std::optional(found->second);
  }

  std::shared_ptr<const Children> fetch_listing(const Place& folder, Depth depth) {
    const uint64_t era = era_;
    const Listing listing = folder.bucket.list(folder.prefix(), depth);
    std::shared_ptr<const Children> children;
    if (listing.is_whole) children = std::make_shared<const Children>(children_in(folder, listing));
    const std::scoped_lock lock(mutex_);
    if (era == era_) listings_[folder.url()] = children;
    return children;
  }

  void cache_listing(const Place& folder) {
    // Inputs are opened in parallel. Without this lock, each would list the same parent folder.
    const std::scoped_lock one_at_a_time(
        listing_mutexes_.at(std::hash<std::string>()(folder.key) % listing_mutexes_.size()));
    if (listing_of(folder)) return;
    try {
      fetch_listing(folder, Depth::first_page);
    } catch (const Error& error) {
      if (error.cause() != Cause::denied && error.cause() != Cause::missing) throw;
      const std::scoped_lock lock(mutex_);
      listings_[folder.url()] = nullptr;
    }
  }

  // Returns the cached status of `place`, or nullopt if the cache cannot tell.
  std::optional<Status> cached_status(const Place& place) {
    // A staging folder is in no listing, but can be read by its name.
    const bool is_listed = is_file_name(Location(place.key).filename());
    const auto siblings = is_listed ? listing_of(place.parent()) : std::nullopt;
    if (siblings && *siblings) {
      const auto found = (*siblings)->find(Location(place.key).filename());
      return found == (*siblings)->end() ? Status() : found->second;
    }
    const std::scoped_lock lock(mutex_);
    const auto found = statuses_.find(place.url());
    return found == statuses_.end() ? std::nullopt : std::optional(found->second);
  }

  // Drops any cache entries that may be older than `now`, a status that is fresh from the server.
  void drop_stale_cache(const Place& place, const Status& now) {
    const std::optional<Status> known = cached_status(place);
    if (known && (known->kind != now.kind || known->version != now.version)) refresh();
    if (now.kind != Status::Kind::folder) return;
    const std::scoped_lock lock(mutex_);
    const std::string prefix = place.url() + '/';
    const auto is_within = [&](const auto& item) { return (item.first + '/').starts_with(prefix); };
    std::erase_if(listings_, is_within);
    std::erase_if(statuses_, is_within);
  }

  Service service_;
  std::mutex mutex_;
  std::array<std::mutex, 64> listing_mutexes_;
  // Keyed by `configuration()` and the bucket's name.
  std::map<std::pair<std::string, std::string>, std::unique_ptr<Bucket>> buckets_;
  // Each with the URL of the folder that it covers.
  std::vector<std::pair<std::string, std::weak_ptr<Lease>>> leases_;
  std::map<std::string, std::shared_ptr<const Children>> listings_;
  std::map<std::string, Status> statuses_;  // For places whose folder has no cached listing.
  // Counts refreshes, so that a response requested before one is not cached.
  std::atomic<uint64_t> era_ = 0;
};

}  // namespace

std::unique_ptr<Store> make_object_store(Service service) {
  return std::make_unique<ObjectStore>(std::move(service));
}

}  // namespace ckavg::objects
