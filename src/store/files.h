// The everyday questions about files, put to whichever store holds them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"
#include "store/store.h"

namespace ckavg {

SourcePtr open_input(const Location& file);

/// All of a small file, such as a config.
std::string read_small_file(const Location& file, const Limit& limit = limits::kIndexBytes);

/// The names in a folder, sorted.
std::vector<std::string> list_folder(const Location& folder);

/// The branches of a repository on the Hub or in its cache. None for any other location.
std::vector<Revision> revisions_of(const Location& location);

Status status_of(const Location& location);
Snapshot snapshot_of(const Location& location);

/// These follow links, and are false where the location leads nowhere.
bool is_folder(const Location& location);
bool is_file(const Location& location);
bool same_file(const Location& a, const Location& b);

/// Whether two small files hold the same bytes. They are read only if the stores cannot tell.
bool have_same_bytes(const Location& a, const Location& b);

/// Whether anything has this name, if only a link that leads nowhere.
bool is_taken(const Location& location);

/// In nanoseconds, or 0 where the location leads nowhere.
int64_t modified_time(const Location& location);

/// The absolute location with every link that exists resolved, and no trailing slash.
Location resolved(const Location& location);

/// The absolute location with no dots and no trailing slash. Links are left as they are.
Location absolute_normal(const Location& location);

/// The same however its folder is spelled. If the last name is a link, that is not followed.
Location place_of(const Location& location);

/// The last name in `location`, also where it ends in a slash or a dot.
std::string base_name(const Location& location);

/// The deepest folder that holds all of `locations`.
Location common_folder(const std::vector<Location>& locations);

/// Its name within `folder` or, if it is elsewhere, all of it.
std::string name_within(const Location& location, const Location& folder);

/// The file `name` of a snapshot of `location`.
Location file_in(const Location& location, const std::string& name);

/// Whether `location` is `folder` or lies below it, once links are resolved.
bool is_within(const Location& location, const Location& folder);

/// The same for two that are resolved already.
bool starts_with(const Location& location, const Location& folder);

/// Empty if it has been deleted.
std::optional<Location> working_folder();

/// Replaces a small file in one step, unless it is no longer as `seen`.
[[nodiscard]] bool write_small_file(const Location& file, std::string_view bytes,
                                    const Snapshot& seen, bool durable);

/// The same, whatever is there.
void replace_small_file(const Location& file, std::string_view bytes, bool durable);

/// Deletes whatever is there, if anything is.
void remove_whatever_is_at(const Location& location);

/// How often to try again when others keep changing a file, before that counts as a failure.
constexpr int kMostAttempts = 100;
[[noreturn]] void fail_as_contended(const Location& location);

}  // namespace ckavg
