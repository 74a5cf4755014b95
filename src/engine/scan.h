// Reads records (byte ranges of input files, such as zip members) only to compute their checksums.
#pragma once

#include <span>
#include <vector>

#include "ckavg/options.h"
#include "engine/verifier.h"

namespace ckavg {

/// Reads the bytes of the expected records that `verifier` has not yet seen. Throws if a record is
/// damaged or a file has changed.
void finish_verifying(Verifier& verifier, const RunOptions& options);

/// Reads all of each record, and returns the checksums.
std::vector<uint32_t> checksums_of(std::span<const RecordPtr> records, Crc kind,
                                   const RunOptions& options);

}  // namespace ckavg
