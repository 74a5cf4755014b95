#pragma once

#include <cstdint>
#include <memory>

#include "store/record.h"

namespace ckavg {

/// Gives random access to deflated records by inflating them into one nameless scratch file, in
/// $TMPDIR or else /var/tmp, which unlike /tmp is seldom held in memory.
class Inflater {
 public:
  /// The `size` bytes that `deflated` stands for. Nothing is inflated until they are read.
  SourcePtr inflate_lazily(const Record& deflated, uint64_t size);

  class Scratch;

 private:
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace ckavg
