// A folder's record says what each of its files holds, so it is written after them all.
#pragma once

#include <string>

#include "model/layout.h"
#include "model/provenance.h"
#include "store/store.h"

namespace ckavg {

/// By the checksums that the engine has filled in.
Contents contents_of(const Layout& layout);

/// Adds the record to the draft, and to `contents`. `listing` is the record without the contents.
/// It gives the record's size.
uint64_t add_record(const std::string& listing, Contents& contents, Draft& draft);

}  // namespace ckavg
