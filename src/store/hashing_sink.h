#pragma once

#include <functional>
#include <memory>
#include <string>

#include "store/sink.h"

namespace ckavg {

/// A sink that passes its `size` bytes on to `sink`, and gives `take` their SHA-256 in hexadecimal
/// when it is finished.
///
/// A hash needs the bytes in order, but they come in any order, and not every store can read them
/// back. So they are also kept in scratch space until then.
std::unique_ptr<Sink> with_sha256(std::unique_ptr<Sink> sink, uint64_t size,
                                  std::function<void(std::string)> take);

}  // namespace ckavg
