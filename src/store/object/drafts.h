// The two kinds of Draft (an output that is invisible until committed) in a bucket: file and
// folder.
#pragma once

#include <functional>
#include <memory>

#include "store/object/place.h"
#include "store/object/upload.h"

namespace ckavg::objects {

/// What a draft needs from its store.
struct DraftHooks {
  std::function<Place(const Location&)> place_of;  ///< Locates a file that is passed to `adopt`.
  ObjectFinder find_object;
  std::function<void()> changed;  ///< Called after each commit.
  Guard guard;  ///< Checks the caller's locks that cover the destination. Never empty.
};

std::unique_ptr<Draft> begin_file(Place destination, DraftHooks hooks);
std::unique_ptr<Draft> begin_folder(Place destination, DraftHooks hooks);

/// Files up to this size are copied through memory. A folder draft also holds them in memory until
/// its commit. A folder may have thousands of files, so the size is only enough for configs and the
/// like.
constexpr uint64_t kSmallFile = uint64_t{32} << 10U;

}  // namespace ckavg::objects
