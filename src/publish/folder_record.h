// Writes an output folder's provenance record. The record lists each file's size and checksum, so
// it is written after all the other files.
#pragma once

#include <string>

#include "model/layout.h"
#include "model/provenance.h"
#include "store/store.h"

namespace ckavg {

/// Returns the size and checksum of each output file. The engine must have filled in the checksums.
Contents contents_of(const Layout& layout);

/// Writes the record into the draft, adds the record's own entry to `contents`, and returns the
/// record's size. `listing` is the record's text before `contents` is added to it.
uint64_t add_record(const std::string& listing, Contents& contents, Draft& draft);

}  // namespace ckavg
