#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace ckavg {

/// One state of a file. Equal versions mean equal bytes. Unequal versions may still have equal
/// bytes, since a copy has a version of its own.
struct Version {
  uint64_t size = 0;
  int64_t modified = 0;  ///< In nanoseconds since 1970, by the store's clock.
  std::string tag;       ///< Anything else that tells versions apart, such as an ETag.
  bool is_link = false;
  std::string hash;  ///< Any other file with this hash has the same bytes. Empty if none is known.

  bool operator==(const Version&) const = default;
};

/// The versions of the files at a location. The files below a folder are keyed by their relative
/// names, and a single file by the empty name. Links are not followed. An empty folder and a
/// missing one both have an empty snapshot.
using Snapshot = std::map<std::string, Version>;

}  // namespace ckavg
