// Every call that differs between operating systems. A build uses either linux.cpp, which relies on
// Linux's extensions, or the portable posix.cpp. When a call fails, errno says why.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "os/descriptor.h"

namespace ckavg::os {

enum class Outcome : uint8_t {
  done,
  failed,
  unsupported,  ///< The system, or the filesystem in question, lacks the operation.
};

/// Atomically exchanges the files or folders at `a` and `b`.
Outcome swap_names(const std::filesystem::path& a, const std::filesystem::path& b);

/// Renames `from` to `to`. Fails with EEXIST if `to` exists.
Outcome rename_unless_taken(const std::filesystem::path& from, const std::filesystem::path& to);

/// Locks the whole file until its descriptor is closed. Fails with EWOULDBLOCK if the file is
/// already locked.
Outcome try_lock(const Descriptor& file);

/// Preallocates `size` bytes. Fails only for lack of space: any other error counts as
/// `unsupported`.
Outcome reserve_space(const Descriptor& file, uint64_t size);

/// Makes a reflink: a range of `to` shares the disk blocks of a range of `from`, until either range
/// is written.
Outcome share_blocks(const Descriptor& from, uint64_t from_offset, const Descriptor& to,
                     uint64_t to_offset, uint64_t size);

// Hints to the kernel, which may have no effect.
void start_write_back(const Descriptor& file, uint64_t offset, uint64_t size);
void expect_sequential_reads(const Descriptor& file);

/// Creates an unlinked file in `folder`, which is gone once it is closed. Returns an empty
/// descriptor on failure.
Descriptor open_unnamed_file(const std::string& folder);

/// Returns a pipe's read end and write end, both closed on exec. Both are empty on failure.
std::array<Descriptor, 2> open_pipe();

unsigned usable_cores();

/// Returns the mount points that the system can list, which may be none. Any other mount point can
/// be detected only by its device number.
std::vector<std::filesystem::path> mount_points();

/// True only if it is certain that no other machine can reach the folder.
bool is_on_own_disk(const std::filesystem::path& folder);

/// Returns an ID that tells this process from any other on any machine, and is safe in a file name.
std::string process_token();

enum class Liveness : uint8_t {
  alive,
  dead,
  out_of_sight,  ///< The process ran on this machine, but in another container.
  elsewhere,     ///< The process ran on another machine, or before the last reboot.
};

/// Returns what is known about the process whose `process_token` was `token`.
Liveness liveness_of(std::string_view token);

}  // namespace ckavg::os
