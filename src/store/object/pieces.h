// Google Cloud Storage makes a large object by joining smaller ones, which ckavg calls pieces.
// Pieces are stored beside the destination, and ckavg's listings omit them:
//
//   .ckavg-pieces-v1/PROCESS/WORD.ckavg-piece
//
// PROCESS is the writer's `os::process_token`, by which others can tell whether the writer was
// killed. WORD is random. The suffix lets a bucket's lifecycle rule match the pieces.
#pragma once

#include <string>
#include <string_view>

#include "store/object/place.h"

namespace ckavg::objects {

constexpr std::string_view kPiecesFolder = ".ckavg-pieces-v1";

/// Returns the folder for the pieces of all uploads to `destination`.
Place pieces_beside(const Place& destination);

/// Returns a unique key below `prefix` for a new piece.
std::string new_piece_key(const std::string& prefix);

/// Deletes each piece whose writer is dead, or that is over a day old. The names in `pieces` are
/// relative to `folder`. A writer that has lost a piece fails, and publishes nothing.
void delete_abandoned(const Place& folder, const Snapshot& pieces);

}  // namespace ckavg::objects
