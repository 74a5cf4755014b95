// Reading records from end to end, for their checksums alone.
#pragma once

#include <span>
#include <vector>

#include "ckavg/options.h"
#include "engine/verifier.h"

namespace ckavg {

/// Reads what `verifier` has not yet seen of its records, and checks that no file has changed.
void finish_verifying(Verifier& verifier, const RunOptions& options);

/// Reads all of each record, and gives their checksums.
std::vector<uint32_t> checksums_of(std::span<const RecordPtr> records, Crc kind,
                                   const RunOptions& options);

}  // namespace ckavg
