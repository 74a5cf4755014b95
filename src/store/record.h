#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/checksum.h"
#include "base/limits.h"
#include "store/source.h"

namespace ckavg {

/// A run of an input's bytes that its format names and may checksum, such as a zip member.
struct Record {
  SourcePtr source;
  std::string name;
  uint64_t offset = 0;
  uint64_t size = 0;
  Crc crc = Crc::none;
  uint32_t checksum = 0;

  /// All of its bytes, verified. For metadata only.
  [[nodiscard]] std::string read(const Limit& limit = limits::kIndexBytes) const;

  /// Throws if `found` is not the stored checksum.
  void verify(uint32_t found) const;
};

using RecordPtr = std::shared_ptr<const Record>;

/// All of a source, with no checksum.
RecordPtr whole_record(const SourcePtr& source);

}  // namespace ckavg
