// Every call that differs between systems. linux.cpp has the best that Linux offers, and posix.cpp
// does without. A build has one of the two. Where a call fails, errno says why.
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
  unsupported,  ///< By this system, or by the filesystem in question.
};

/// Gives each of the two the other's name, in one step.
Outcome swap_names(const std::filesystem::path& a, const std::filesystem::path& b);

/// Fails with EEXIST if something is at `to`.
Outcome rename_unless_taken(const std::filesystem::path& from, const std::filesystem::path& to);

/// Locks the whole file until its descriptor is closed. Fails with EWOULDBLOCK if another has it.
Outcome try_lock(const Descriptor& file);

/// Fails only for want of space.
Outcome reserve_space(const Descriptor& file, uint64_t size);

/// Makes blocks of `to` share those of `from`, until either is written. It is known as a reflink.
Outcome share_blocks(const Descriptor& from, uint64_t from_offset, const Descriptor& to,
                     uint64_t to_offset, uint64_t size);

// These two are only hints.
void start_write_back(const Descriptor& file, uint64_t offset, uint64_t size);
void expect_sequential_reads(const Descriptor& file);

/// A file in `folder` that has no name, and so is gone once it is closed. Empty on failure.
Descriptor open_unnamed_file(const std::string& folder);

/// The end to read and the end to write, both closed on exec. Empty on failure.
std::array<Descriptor, 2> open_pipe();

unsigned usable_cores();

/// All that the system can name. Any other shows only by having a device of its own.
std::vector<std::filesystem::path> mount_points();

/// True only if it is certain that no other machine can reach the folder.
bool is_on_own_disk(const std::filesystem::path& folder);

/// Tells this process from any other on any machine. It is fit to be part of a file's name.
std::string process_token();

enum class Liveness : uint8_t {
  alive,
  dead,
  out_of_sight,  ///< It ran on this machine, but in another container.
  elsewhere,     ///< It ran on another machine, or before this one was last started.
};

Liveness liveness_of(std::string_view token);

}  // namespace ckavg::os
