#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/checksum.h"
#include "base/limits.h"
#include "store/source.h"

namespace ckavg {

/// A byte range of an input that the file format names and may checksum, such as a zip member.
struct Record {
  SourcePtr source;
  std::string name;
  uint64_t offset = 0;
  uint64_t size = 0;
  Crc crc = Crc::none;
  uint32_t checksum = 0;

  /// Reads the whole record into memory, and verifies its checksum. Meant for metadata only.
  [[nodiscard]] std::string read(const Limit& limit = limits::kIndexBytes) const;

  /// Throws if `found` is not the stored checksum.
  void verify(uint32_t found) const;
};

using RecordPtr = std::shared_ptr<const Record>;

/// Returns a record that covers all of `source`, and has no checksum.
RecordPtr whole_record(const SourcePtr& source);

}  // namespace ckavg
