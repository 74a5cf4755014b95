#pragma once

#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/tensor.h"

namespace ckavg {

/// Checks the inputs' checksums from the bytes that are being read anyway. Without this, damaged
/// data would go into the output under a fresh, valid checksum.
class Verifier {
 public:
  /// A part of a record that nothing has read.
  struct Gap {
    const Record* record;
    uint64_t offset;
    uint64_t size;
  };

  /// If not `enabled`, it checks no checksums, but still that the files have not changed.
  explicit Verifier(bool enabled) : enabled_(enabled) {}

  /// Names what will be read. Call these before any thread starts.
  void expect(const Record& record);
  void expect(const Tensor& tensor, const Box& box);

  /// Enters bytes that were read. Throws if they complete a record and it is damaged.
  void saw(const Record& record, uint64_t offset, std::string_view bytes);

  /// What must still be read and entered to complete every record.
  [[nodiscard]] std::vector<Gap> gaps() const;

  /// Throws if a file was modified while it was being read.
  void check_unchanged() const;

 private:
  bool enabled_;
  std::vector<const Record*> records_;
  std::unordered_map<const Record*, std::unique_ptr<ChecksumLedger>> ledgers_;
};

}  // namespace ckavg
