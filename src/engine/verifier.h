#pragma once

#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/tensor.h"

namespace ckavg {

/// Checks the inputs' checksums from the bytes that are being read anyway. Without this check,
/// damaged data would go into the output under a fresh, valid checksum.
class Verifier {
 public:
  /// A part of a record that nothing has read.
  struct Gap {
    const Record* record;
    uint64_t offset;
    uint64_t size;
  };

  /// If not `enabled`, skips the checksums, but still checks that the files have not changed.
  explicit Verifier(bool enabled) : enabled_(enabled) {}

  /// Registers a record (a byte range of an input file, such as a zip member), or the records
  /// behind a box, as due to be read. Call `expect` before any thread starts.
  void expect(const Record& record);
  void expect(const Tensor& tensor, const Box& box);

  /// Adds bytes that were read to the record's checksum. Throws if the record is then complete and
  /// its checksum is wrong.
  void saw(const Record& record, uint64_t offset, std::string_view bytes);

  /// Returns the ranges that must still be read and passed to `saw` to complete every record.
  [[nodiscard]] std::vector<Gap> gaps() const;

  /// Throws if a file was modified while it was being read.
  void check_unchanged() const;

 private:
  bool enabled_;
  std::vector<const Record*> records_;
  std::unordered_map<const Record*, std::unique_ptr<ChecksumLedger>> ledgers_;
};

}  // namespace ckavg
