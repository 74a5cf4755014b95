#include "store/object/pieces.h"

#include <fmt/format.h>

#include <chrono>

#include "os/parallel.h"
#include "os/platform.h"
#include "store/object/lease.h"

namespace ckavg::objects {

Place pieces_beside(const Place& destination) {
  const Place parent = destination.parent();
  return {parent.bucket, parent.prefix().append(kPiecesFolder)};
}

std::string new_piece_key(const std::string& prefix) {
  return fmt::format("{}{}/{}.ckavg-piece", prefix, os::process_token(), unique_word());
}

void delete_abandoned(const Place& folder, const Snapshot& pieces) {
  const auto yesterday = std::chrono::system_clock::now() - std::chrono::days(1);
  std::vector<std::string> keys;
  for (const auto& [name, version] : pieces) {
    const Location key = folder.key_of(name);
    if (key.extension() != ".ckavg-piece") continue;
    if (std::chrono::nanoseconds(version.modified) < yesterday.time_since_epoch() ||
        os::liveness_of(key.parent_path().filename().native()) == os::Liveness::dead) {
      keys.push_back(key);
    }
  }
  parallel_for(keys.size(), thread_count(16),
               [&](uint64_t i, unsigned /*thread*/) { folder.bucket.discard(keys[i]); });
}

}  // namespace ckavg::objects
