// Zip archives, with zip64:
//
//   for each member   local header: 30 bytes, name, extra fields
//                     data
//   for each member   directory entry: 46 bytes, name, extra fields, comment
//   perhaps           zip64 end record (56 bytes) and its locator (20 bytes)
//                     end record: 22 bytes, comment
//
// A 16- or 32-bit field that is all ones stands for a 64-bit one in the zip64 extra field or end
// record. Only the directory is trusted for sizes and checksums: PyTorch zeroes the local ones.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "codec/bytes.h"
#include "codec/inflate.h"
#include "store/record.h"

namespace ckavg::zip {

constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kEndRecord = "PK\x05\x06";
constexpr std::string_view kZip64EndRecord = "PK\x06\x06";
constexpr std::string_view kZip64Locator = "PK\x06\x07";
constexpr uint16_t kZip64Field = 1;
constexpr uint32_t kSeeZip64 = 0xffffffff;

/// The name of an archive's first member, from its first bytes. Empty if they are not a zip's.
std::string_view first_name(std::string_view head);

/// Reads the directory at once. Where a member's data starts is said only by its own header, which
/// would cost a read for each tensor. In an archive that is packed as PyTorch packs it, that place
/// follows from the directory, and so no header but the first is read. One thread uses each.
class Reader {
 public:
  /// The archive takes `size` bytes of `source` from `start`.
  Reader(SourcePtr source, uint64_t start, uint64_t size);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  /// In the order of the directory, without folders.
  [[nodiscard]] const std::vector<std::string_view>& names() const { return names_; }

  [[nodiscard]] const std::string& comment() const { return comment_; }

  /// The same record for each call with a name, or null if there is no such member.
  ///
  /// A deflated member is inflated to scratch space when it is first read. A checksum of 0 counts
  /// as absent, since PyTorch stores that when checksums are switched off.
  RecordPtr find(std::string_view name);

 private:
  struct Entry {
    std::string_view name;
    uint16_t flags = 0;
    uint16_t method = 0;
    uint32_t checksum = 0;
    uint64_t stored_size = 0;
    uint64_t size = 0;
    uint64_t header_offset = 0;
    uint64_t next_offset = 0;  // Of the header after it, or of the directory.
    std::string header;        // Empty unless it has been read ahead.
    RecordPtr record;
  };
  struct Directory {
    uint64_t count = 0;
    uint64_t size = 0;
    uint64_t offset = 0;
  };

  static Entry read_entry(ByteReader& in);
  void check_range(uint64_t offset, uint64_t count) const;
  [[nodiscard]] std::string read(uint64_t offset, uint64_t count) const;
  Directory find_directory();
  [[nodiscard]] Directory read_zip64_end(uint64_t offset) const;
  static std::optional<uint64_t> deduce_data(const Entry& entry);
  [[nodiscard]] bool is_packed_by_pytorch(const Entry& first) const;
  void read_headers_at_once();
  [[nodiscard]] uint64_t read_header(const Entry& entry) const;
  [[nodiscard]] uint64_t find_data(const Entry& entry);
  RecordPtr locate(const Entry& entry);

  SourcePtr source_;
  uint64_t start_;
  uint64_t size_;
  std::string comment_;
  std::string directory_;
  std::vector<std::string_view> names_;
  std::vector<Entry> entries_;  // Sorted by name.
  bool deduces_ = false;
  bool has_read_headers_ = false;
  Inflater inflater_;
};

/// Plans an archive of stored members, so that their data can be written in any order.
class Builder {
 public:
  /// Each member's data starts at a multiple of this, as PyTorch's memory-mapped loading expects.
  static constexpr uint64_t kAlignment = 64;

  /// The archive's comment. One that is too long for the format is left out.
  std::string comment;

  /// Reserves room for a member, and gives the offset of its data.
  uint64_t add(std::string name, uint64_t size);

  /// The same for a copy of a record. A large one gets the place within a block that it has in its
  /// own file, so that a filesystem can let the two share their bytes.
  uint64_t add_copy(std::string name, const Record& record);

  [[nodiscard]] uint64_t size() const;

  /// The header of a member, by its place in the order that they were added.
  [[nodiscard]] Patch header(size_t member, uint32_t checksum) const;

  /// All that follows the last member's data, given the checksums of them all.
  [[nodiscard]] Patch ending(std::span<const uint32_t> checksums) const;

 private:
  struct Member {
    std::string name;
    uint64_t size;
    uint64_t header_offset;
    uint64_t more_padding = 0;  // A multiple of the alignment.
  };

  static std::string local_header(const Member& member, uint32_t checksum);
  [[nodiscard]] std::string directory(std::span<const uint32_t> checksums) const;

  std::vector<Member> members_;
  uint64_t data_end_ = 0;
};

}  // namespace ckavg::zip
