// A folder of torch.distributed.checkpoint: .metadata, and data files that are each a run of whole
// torch.save zips, one for each chunk.
#pragma once

#include "formats/driver.h"

namespace ckavg::dcp {

extern const Driver kDriver;

}  // namespace ckavg::dcp
