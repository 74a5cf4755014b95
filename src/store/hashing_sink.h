#pragma once

#include <functional>
#include <memory>
#include <string>

#include "store/sink.h"

namespace ckavg {

/// Returns a sink that forwards `size` bytes to `sink`. On `finish`, the callback `take` receives
/// their SHA-256 in hexadecimal.
///
/// A hash needs the bytes in order, but writes come in any order, and not every store can read an
/// output back. So the bytes are also kept in a scratch file until `finish`.
std::unique_ptr<Sink> with_sha256(std::unique_ptr<Sink> sink, uint64_t size,
                                  std::function<void(std::string)> take);

}  // namespace ckavg
