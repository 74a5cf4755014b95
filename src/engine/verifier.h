#pragma once

#include <memory>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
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
  /// behind a box, as due to be read. Do not call `expect` while any thread is reading.
  void expect(const RecordPtr& record);
  void expect(const Tensor& tensor, const Box& box);

  /// Registers a file for `check_unchanged` alone.
  void expect(const SourcePtr& source);

  /// Adds bytes that were read to the record's checksum. Throws if the record is then complete and
  /// its checksum is wrong. Ignores a record that is not expected.
  void saw(const Record& record, uint64_t offset, std::string_view bytes);

  /// Returns the ranges that must still be read and passed to `saw` to complete every record.
  [[nodiscard]] std::vector<Gap> gaps() const;

  /// Throws if a file was modified while it was being read.
  void check_unchanged() const;

 private:
  bool enabled_;
  std::vector<RecordPtr> records_;  // Those that have a ledger, in the order of `expect`.
  std::unordered_map<const Record*, ChecksumLedger> ledgers_;
  std::vector<SourcePtr> sources_;
  std::unordered_set<const Source*> known_sources_;
};

}  // namespace ckavg
