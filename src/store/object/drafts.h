// The two kinds of Draft in a bucket.
#pragma once

#include <functional>
#include <memory>

#include "store/object/place.h"

namespace ckavg::objects {

/// What a draft needs from its store.
struct DraftHooks {
  std::function<Place(const Location&)> place_of;  ///< Finds the files that are adopted.
  std::function<void()> changed;                   ///< Called after each commit.
  Guard guard;  ///< For the locks that the caller holds over the destination. Never empty.
};

std::unique_ptr<Draft> begin_file(Place destination, DraftHooks hooks);
std::unique_ptr<Draft> begin_folder(Place destination, DraftHooks hooks);

/// Files up to this size are copied through memory, and those of a folder wait there until it is
/// committed. A folder may have thousands of files, so this suffices only for configs and the like.
constexpr uint64_t kSmallFile = uint64_t{32} << 10U;

}  // namespace ckavg::objects
