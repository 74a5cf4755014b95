#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace ckavg {

/// One state of a file. Equal versions mean equal bytes. Unequal ones need not mean other bytes,
/// since a copy has a version of its own.
struct Version {
  uint64_t size = 0;
  int64_t modified = 0;  ///< In nanoseconds since 1970, by the store's clock.
  std::string tag;       ///< Whatever else the store has to tell versions apart.
  bool is_link = false;
  std::string hash;  ///< Any other file with this hash has the same bytes. Empty if none is known.

  bool operator==(const Version&) const = default;
};

/// The files at a location: those below a folder by their relative names, or a lone file under the
/// empty name. Links are not followed. An empty folder is the same as none.
using Snapshot = std::map<std::string, Version>;

}  // namespace ckavg
