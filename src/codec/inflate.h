#pragma once

#include <cstdint>
#include <memory>

#include "store/record.h"

namespace ckavg {

class Scratch;

/// Gives random access to deflated records by inflating them into one scratch file.
class Inflater {
 public:
  /// Returns a source for the `size` bytes that `deflated` inflates to. Nothing is inflated until
  /// the first read from that source.
  SourcePtr inflate_lazily(const Record& deflated, uint64_t size);

 private:
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace ckavg
