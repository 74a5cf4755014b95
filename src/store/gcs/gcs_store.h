#pragma once

#include "store/store.h"

namespace ckavg::gcs {

/// Serves gs://BUCKET/NAME, through Google Cloud Storage's JSON API.
Store& gcs_store();

}  // namespace ckavg::gcs
