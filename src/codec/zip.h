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
#include <unordered_set>
#include <vector>

#include "codec/bytes.h"
#include "codec/decoded_source.h"
#include "store/record.h"

namespace ckavg::zip {

constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kEndRecord = "PK\x05\x06";
constexpr std::string_view kZip64EndRecord = "PK\x06\x06";
constexpr std::string_view kZip64Locator = "PK\x06\x07";
constexpr uint16_t kZip64Field = 1;
constexpr uint32_t kSeeZip64 = 0xffffffff;

// Two of a member's flags.
constexpr uint16_t kHasDescriptor = 8;  ///< A descriptor of 16 or 24 bytes follows the data.
constexpr uint16_t kUtf8Name = 0x0800;

/// Neighbouring members that another archive can hold byte for byte, with the descriptors and the
/// headers between them.
struct MemberRun {
  struct Member {
    std::string name;
    uint16_t flags = 0;
    uint64_t header_offset = 0;  ///< Within the source file, as the records' offsets are.
    RecordPtr data;
    RecordPtr
        gap;  ///< The bytes from the end of `data` to the next member's data or the run's end.
  };

  std::vector<Member> members;

  /// The run starts at its first member's data, so the first header is not a part of the run.
  [[nodiscard]] uint64_t start() const { return members.front().data->offset; }
  [[nodiscard]] uint64_t size() const {
    return members.back().gap->offset + members.back().gap->size - start();
  }
};

/// Returns the name of an archive's first member, given the archive's first bytes. Returns an empty
/// string if `head` is not the start of a zip.
std::string_view first_name(std::string_view head);

/// Finds the members of a zip archive. The constructor reads the whole directory. Not thread-safe.
///
/// Only a member's local header states where the data starts, and reading every header would cost a
/// read per tensor. In an archive that is packed as PyTorch packs it, the data offsets can be
/// deduced from the directory, so only the first header is read.
class Reader {
 public:
  /// Opens the archive that occupies `size` bytes of `source`, from offset `start`.
  Reader(SourcePtr source, uint64_t start, uint64_t size);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  /// Returns the members' names in directory order, leaving out folders.
  [[nodiscard]] const std::vector<std::string_view>& names() const { return names_; }

  [[nodiscard]] const std::string& comment() const { return comment_; }

  /// Returns the byte range of a member's data, or null if there is no such member. Calls with the
  /// same name return the same pointer.
  ///
  /// A deflated member is inflated to scratch space when it is first read. A checksum of 0 counts
  /// as absent, since PyTorch stores that when checksums are switched off.
  RecordPtr find(std::string_view name);

  /// Returns the runs of at least `least_size` bytes whose members all have their data in
  /// `records`. Checks the local headers of the runs' members, and throws if a header is damaged.
  std::vector<MemberRun> find_runs(const std::unordered_set<const Record*>& records,
                                   uint64_t least_size);

 private:
  struct Entry {
    std::string_view name;
    uint16_t flags = 0;
    uint16_t method = 0;
    uint32_t checksum = 0;
    uint64_t stored_size = 0;
    uint64_t size = 0;
    uint64_t header_offset = 0;
    uint64_t next_offset = 0;  // The offset of the next member's header, or of the directory.
    std::string header;        // The local header, if it has been prefetched.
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
  void read_headers_at_once(std::span<Entry* const> entries) const;
  [[nodiscard]] uint64_t read_header(const Entry& entry) const;
  [[nodiscard]] uint64_t find_data(const Entry& entry);
  RecordPtr locate(const Entry& entry);
  [[nodiscard]] bool can_be_in_run(const Entry& entry) const;
  [[nodiscard]] MemberRun make_run(std::span<Entry* const> entries) const;

  SourcePtr source_;
  uint64_t start_;
  uint64_t size_;
  std::string comment_;
  std::string directory_;
  std::vector<std::string_view> names_;
  std::vector<Entry> entries_;  // Sorted by name.
  bool deduces_ = false;
  bool has_read_headers_ = false;
  DecodedSources decoded_;
};

/// Lays out an archive of uncompressed members, so that their data can be written in any order.
class Builder {
 public:
  /// Each member's data starts at a multiple of this, as PyTorch's memory-mapped loading expects.
  static constexpr uint64_t kAlignment = 64;

  /// The archive's comment, which is omitted if it exceeds the format's limit of 65,535 bytes.
  std::string comment;

  /// Reserves room for a member, and returns the offset of the member's data.
  uint64_t add(std::string name, uint64_t size);

  /// Like `add`, for a member that is a copy of `record`. A large record is padded to the same
  /// offset within a filesystem block as in the source file, so that the filesystem can share
  /// blocks between the two files.
  uint64_t add_copy(std::string name, const Record& record);

  /// Adds all the members of `run`, and returns the offset at which the caller must put the run's
  /// bytes. Only the first of the members needs a header.
  uint64_t add_run(const MemberRun& run);

  [[nodiscard]] uint64_t size() const;

  /// Returns a member's local header. Members are numbered in the order in which they were added.
  [[nodiscard]] Patch header(size_t member, uint32_t checksum) const;

  /// Returns the directory and the end records. `checksums` has one CRC32 for each member.
  [[nodiscard]] Patch ending(std::span<const uint32_t> checksums) const;

 private:
  struct Member {
    std::string name;
    uint64_t size;
    uint64_t header_offset;
    uint64_t more_padding = 0;  // A multiple of the alignment.
    uint16_t flags = kUtf8Name;
  };

  static void put_description(std::string& out, const Member& member, uint32_t checksum,
                              bool zip64);
  uint64_t pad_like(uint64_t source_offset, uint64_t offset);
  static std::string local_header(const Member& member, uint32_t checksum);
  [[nodiscard]] std::string directory(std::span<const uint32_t> checksums) const;

  std::vector<Member> members_;
  uint64_t data_end_ = 0;
};

}  // namespace ckavg::zip
