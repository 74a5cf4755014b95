#pragma once

#include "store/store.h"

namespace ckavg::s3 {

/// Serves s3://BUCKET/KEY, on AWS or on any server that speaks its protocol.
Store& s3_store();

}  // namespace ckavg::s3
