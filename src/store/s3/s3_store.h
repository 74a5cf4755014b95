#pragma once

#include "store/store.h"

namespace ckavg::s3 {

/// Returns the store for s3://BUCKET/KEY, on AWS or on any S3-compatible server.
Store& s3_store();

}  // namespace ckavg::s3
