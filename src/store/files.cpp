#include "store/files.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "store/hub/hub_cache.h"
#include "store/local/local_store.h"
#include "store/record.h"

namespace ckavg {

SourcePtr open_input(const Location& file) { return store_of(file).open(file); }

std::string read_small_file(const Location& file, const Limit& limit) {
  return whole_record(open_input(file))->read(limit);
}

std::vector<std::string> list_folder(const Location& folder) {
  std::vector<std::string> names;
  for (Listed& item : store_of(folder).list(folder)) names.push_back(std::move(item.name));
  return names;
}

std::vector<Revision> revisions_of(const Location& location) {
  const std::vector<Revision> cached = hub::cached_revisions(location);
  return cached.empty() ? store_of(location).revisions(location) : cached;
}

Status status_of(const Location& location) { return store_of(location).stat(location); }

Snapshot snapshot_of(const Location& location) { return store_of(location).snapshot(location); }

bool is_folder(const Location& location) {
  return status_of(location).kind == Status::Kind::folder;
}

bool is_file(const Location& location) { return status_of(location).kind == Status::Kind::file; }

bool same_file(const Location& a, const Location& b) {
  const std::string identity = status_of(a).identity;
  return !identity.empty() && identity == status_of(b).identity;
}

bool have_same_bytes(const Location& a, const Location& b) {
  const Version first = status_of(a).version;
  const Version second = status_of(b).version;
  const bool have_one_hash = !first.hash.empty() && first.hash == second.hash;
  return have_one_hash || same_file(a, b) || read_small_file(a) == read_small_file(b);
}

bool is_taken(const Location& location) {
  const Status status = status_of(location);
  return status.kind != Status::Kind::absent || status.is_link;
}

int64_t modified_time(const Location& location) { return status_of(location).version.modified; }

Location resolved(const Location& location) { return store_of(location).resolve(location); }

Location absolute_normal(const Location& location) { return store_of(location).absolute(location); }

Location place_of(const Location& location) {
  const Location named = location.has_filename() ? location : location.parent_path();
  if (named.filename() == "." || named.filename() == "..") return resolved(named);
  return resolved(named.parent_path()) / named.filename();
}

std::string base_name(const Location& location) {
  const Location name = location.filename();
  const bool is_plain = !name.empty() && name != "." && name != "..";
  return is_plain ? name : absolute_normal(location).filename();
}

Location common_folder(const std::vector<Location>& locations) {
  Location folder = absolute_normal(locations.front()).parent_path();
  for (const Location& location : locations) {
    const Location own = absolute_normal(location).parent_path();
    while (!starts_with(own, folder) && folder.has_relative_path()) folder = folder.parent_path();
  }
  return folder;
}

std::string name_within(const Location& location, const Location& folder) {
  const Location whole = absolute_normal(location);
  const bool is_inside = folder.has_relative_path() && starts_with(whole, folder);
  return is_inside ? whole.lexically_relative(folder) : location;
}

Location file_in(const Location& location, const std::string& name) {
  return name.empty() ? location : location / name;
}

bool is_within(const Location& location, const Location& folder) {
  return starts_with(resolved(location), resolved(folder));
}

bool starts_with(const Location& location, const Location& folder) {
  return std::mismatch(folder.begin(), folder.end(), location.begin(), location.end()).first ==
         folder.end();
}

std::optional<Location> working_folder() { return local_working_folder(); }

bool write_small_file(const Location& file, std::string_view bytes, const Snapshot& seen,
                      bool durable) {
  const std::unique_ptr<Draft> draft = store_of(file).begin(file, Form::file, durable);
  const std::unique_ptr<Sink> sink = draft->create("", bytes.size());
  sink->write(0, bytes);
  sink->finish();
  return draft->commit(seen, {});
}

void replace_small_file(const Location& file, std::string_view bytes, bool durable) {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (write_small_file(file, bytes, snapshot_of(file), durable)) return;
  }
  fail_as_contended(file);
}

void remove_whatever_is_at(const Location& location) {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (store_of(location).remove(location, snapshot_of(location))) return;
  }
  fail_as_contended(location);
}

void fail_as_contended(const Location& location) {
  fail(ErrorKind::io, "{} keeps changing. Is another program writing it?",
       quote(location.native()));
}

}  // namespace ckavg
