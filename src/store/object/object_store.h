#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "store/object/bucket.h"
#include "store/store.h"

namespace ckavg::objects {

/// An object storage service, such as S3.
struct Service {
  /// The prefixes of the environment variables that configure the service. If a program changes
  /// such a variable between two calls, the second call connects again.
  std::vector<std::string> variables;

  std::function<std::unique_ptr<Bucket>(const std::string& name)> connect;
};

/// Returns a store for all of a service's buckets, at SCHEME://BUCKET/KEY.
std::unique_ptr<Store> make_object_store(Service service);

}  // namespace ckavg::objects
