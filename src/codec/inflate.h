#pragma once

#include <cstdint>
#include <memory>

#include "store/record.h"

namespace ckavg {

class Scratch;

/// Gives random access to deflated records by inflating them into one scratch file.
class Inflater {
 public:
  /// The `size` bytes that `deflated` stands for. Nothing is inflated until they are read.
  SourcePtr inflate_lazily(const Record& deflated, uint64_t size);

 private:
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace ckavg
