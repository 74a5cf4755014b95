#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "store/object/bucket.h"
#include "store/store.h"

namespace ckavg::objects {

struct Service {
  /// How the names of the environment variables start that configure the service. A program may
  /// change such a variable between two calls, and the next call then connects anew.
  std::vector<std::string> variables;

  std::function<std::unique_ptr<Bucket>(const std::string& name)> connect;
};

/// The store of all of a service's buckets, at SCHEME://BUCKET/KEY.
std::unique_ptr<Store> make_object_store(Service service);

}  // namespace ckavg::objects
