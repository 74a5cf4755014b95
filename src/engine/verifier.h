#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/joint_checksum.h"
#include "model/tensor.h"

namespace ckavg {

/// Some consecutive bytes of a record.
struct RecordPart {
  const Record* record = nullptr;
  uint64_t offset = 0;
  uint64_t size = 0;
};

/// Checks the inputs' checksums from the bytes that are being read anyway. Without this check,
/// damaged data would go into the output under a fresh, valid checksum.
class Verifier {
  struct Group;

 public:
  /// A promise to overlay the same part of several records, as JointChecksum describes.
  struct Claim {
    Group* group = nullptr;  ///< Null if nothing was claimed.
    uint64_t offset = 0;
    uint64_t size = 0;
    Crc kind = Crc::none;
    uint64_t overhang = 0;

    /// Where each part starts in the overlay. A part with no place goes to `saw` as usual.
    std::vector<std::optional<uint64_t>> places;

    [[nodiscard]] std::optional<uint64_t> place_of(size_t part) const {
      return group != nullptr ? places[part] : std::nullopt;
    }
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

  /// Picks those of `parts` that can share one checksum. A part with no record is passed over. If
  /// the result has a group, the caller must overlay the parts that have a place, and call
  /// `settle`.
  [[nodiscard]] Claim claim(std::span<const RecordPart> parts);

  /// Like `saw`, for the parts of a claim. An error names the damaged record.
  void settle(const Claim& claim, uint32_t overlay_checksum);

  /// Returns the parts that must still be read and passed to `saw` to complete every record.
  [[nodiscard]] std::vector<RecordPart> gaps() const;

  /// Throws if a file was modified while it was being read.
  void check_unchanged() const;

 private:
  struct Entry {
    explicit Entry(const RecordPtr& expected)
        : record(expected), ledger(expected->crc, expected->size) {}

    RecordPtr record;
    ChecksumLedger ledger;  // Counts the bytes that were overlaid as zeros.
    Group* group = nullptr;
    uint64_t place = 0;  // Within the group's overlays.
  };

  // Records that share a checksum. A record joins at most one group.
  struct Group {
    std::vector<const Entry*> members;
    JointChecksum checksum;
    size_t open_claims = 0;

    [[nodiscard]] bool is_complete_and_wrong() const;
    [[noreturn]] void name_the_damage() const;
  };

  [[nodiscard]] Entry* find(const Record* record) const;
  Group* form_group(std::span<Entry* const> entries);

  bool enabled_;
  std::deque<Entry> entries_;  // In the order of `expect`.
  std::unordered_map<const Record*, Entry*> entry_of_;
  std::mutex groups_mutex_;  // Also guards each entry's `group`.
  std::deque<Group> groups_;
  std::vector<SourcePtr> sources_;
  std::unordered_set<const Source*> known_sources_;
};

}  // namespace ckavg
