// Everyday file operations. Each goes to the store that serves the location.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"
#include "store/store.h"

namespace ckavg {

SourcePtr open_input(const Location& file);

/// Reads all of a small file, such as a config. Throws if its size exceeds `limit`.
std::string read_small_file(const Location& file, const Limit& limit = limits::kIndexBytes);

/// Returns the names in a folder, sorted.
std::vector<std::string> list_folder(const Location& folder);

/// Returns the branches of a repository on the Hugging Face Hub or in the Hub's local cache.
/// Returns none for any other location.
std::vector<Revision> revisions_of(const Location& location);

Status status_of(const Location& location);
Snapshot snapshot_of(const Location& location);

/// These three follow links, and return false if the location does not exist.
bool is_folder(const Location& location);
bool is_file(const Location& location);
bool same_file(const Location& a, const Location& b);

/// Whether two small files hold the same bytes. Reads the files only if their hashes or identities
/// do not already show that they are equal.
bool have_same_bytes(const Location& a, const Location& b);

/// Whether anything has this name, even a dangling link.
bool is_taken(const Location& location);

/// Returns nanoseconds since 1970, or 0 if the location does not exist.
int64_t modified_time(const Location& location);

/// Returns the absolute location with every link that exists resolved, and no trailing slash.
Location resolved(const Location& location);

/// Returns the absolute location with no "." or ".." and no trailing slash. Does not resolve links.
Location absolute_normal(const Location& location);

/// Like `resolved`, but does not follow a link in the last component.
Location place_of(const Location& location);

/// Returns the last name in `location`, even if `location` ends in a slash, "." or "..".
std::string base_name(const Location& location);

/// Returns the deepest folder that holds all of `locations`.
Location common_folder(const std::vector<Location>& locations);

/// Returns `location` relative to `folder`, or unchanged if it is not inside `folder`.
std::string name_within(const Location& location, const Location& folder);

/// Returns the location of the entry `name` in a snapshot of `location`. An empty name stands for
/// `location` itself.
Location file_in(const Location& location, const std::string& name);

/// Whether `location` is `folder` or lies below it, once links are resolved.
bool is_within(const Location& location, const Location& folder);

/// Like `is_within`, but only compares the paths, which must be resolved already.
bool starts_with(const Location& location, const Location& folder);

/// Returns the current directory, or nullopt if it has been deleted.
std::optional<Location> working_folder();

/// Atomically replaces a small file. Returns false, and changes nothing, if the file no longer
/// matches the snapshot `seen`.
[[nodiscard]] bool write_small_file(const Location& file, std::string_view bytes,
                                    const Snapshot& seen, bool durable);

/// Like `write_small_file`, but replaces whatever version is there.
void replace_small_file(const Location& file, std::string_view bytes, bool durable);

/// Deletes the file, link or folder at `location`, if there is one.
void remove_whatever_is_at(const Location& location);

/// How many attempts to make at a file that others keep changing, before `fail_as_contended`.
constexpr int kMostAttempts = 100;
[[noreturn]] void fail_as_contended(const Location& location);

}  // namespace ckavg
