// Reads by position from data that is stored compressed, and so can be decoded only front to back.
//
// The engine reads each tensor nearly in order, so a source keeps one decoder open and decodes
// straight into the reader's buffer. Threads take turns at a source, lowest offset first. They thus
// work on different inputs at a time, and decode in parallel. A source holds no memory once its
// last byte has been read.
//
// A read behind the decoder starts again from the beginning. If that happens so often that the work
// would be quadratic, as for a transposed tensor, the source is decoded once into a scratch file.
#pragma once

#include <cstdint>
#include <memory>

#include "codec/decoder.h"
#include "store/record.h"

namespace ckavg {

class Scratch;

/// Makes the sources of one checkpoint, which share a scratch file if any of them needs one.
class DecodedSources {
 public:
  /// Returns a source for the `size` bytes that `stored` decodes to. Reads nothing yet.
  SourcePtr open(const Record& stored, Compression compression, uint64_t size);

 private:
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace ckavg
