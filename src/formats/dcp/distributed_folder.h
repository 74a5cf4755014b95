// The driver for a torch.distributed.checkpoint folder. The folder holds .metadata, and data files
// that are each a sequence of whole torch.save zips, one for each chunk.
#pragma once

#include "formats/driver.h"

namespace ckavg::dcp {

extern const Driver kDriver;

}  // namespace ckavg::dcp
