// Google Cloud Storage makes a large object by joining smaller ones, which ckavg calls pieces. They
// stand beside the destination, and no listing of ckavg's shows them:
//
//   .ckavg-pieces-v1/PROCESS/WORD.ckavg-piece
//
// PROCESS is the writer's `os::process_token`, by which others can tell that it was killed. The
// suffix lets a bucket's lifecycle rule match the pieces.
#pragma once

#include <string>
#include <string_view>

#include "store/object/place.h"

namespace ckavg::objects {

constexpr std::string_view kPiecesFolder = ".ckavg-pieces-v1";

/// The folder for the pieces of all that is uploaded to `destination`.
Place pieces_beside(const Place& destination);

/// A key below `prefix` that no other piece has.
std::string new_piece_key(const std::string& prefix);

/// Deletes those of `pieces` whose writer is dead, or that are over a day old. Their names are
/// relative to `folder`. A writer that has lost a piece fails, and publishes nothing.
void delete_abandoned(const Place& folder, const Snapshot& pieces);

}  // namespace ckavg::objects
