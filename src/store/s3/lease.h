// A lock in a bucket is an object that is created only if there is none. It names its holder, who
// writes it again every few seconds. It may be taken over once its holder is known to be dead, or
// has not written it for a minute.
#pragma once

#include <functional>
#include <string>

#include "store/s3/bucket.h"

namespace ckavg::s3 {

/// As `Store::lock`.
Lock take_lease(Bucket& bucket, const std::string& key, const std::function<void()>& waiting);

/// Text that no other process or call will come up with.
std::string unique_word();

}  // namespace ckavg::s3
