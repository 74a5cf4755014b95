#include <algorithm>

#include "base/fail.h"
#include "codec/zip.h"
#include "store/sink.h"

namespace ckavg::zip {
namespace {

constexpr uint16_t kVersion = 20;
constexpr uint16_t kZip64Version = 45;

uint32_t narrowed(uint64_t value) {
  return static_cast<uint32_t>(std::min<uint64_t>(value, kSeeZip64));
}

// Returns the zip64 extra field for the `values` that do not fit in 32 bits. The result is empty if
// all of them fit.
std::string zip64_field(std::initializer_list<uint64_t> values) {
  std::string wide;
  for (const uint64_t value : values) {
    if (value >= kSeeZip64) put<uint64_t>(wide, value);
  }
  if (wide.empty()) return {};
  std::string field;
  put<uint16_t>(field, kZip64Field);
  put<uint16_t>(field, wide.size());
  return field + wide;
}

// Appends the end records to the directory in `out`, except for the comment's size and text.
void put_end_records(std::string& out, uint64_t count, uint64_t directory_offset) {
  const uint64_t directory_size = out.size();
  out += kZip64EndRecord;
  put<uint64_t>(out, 44);  // The size of the rest.
  put<uint16_t>(out, kZip64Version);
  put<uint16_t>(out, kZip64Version);
  put<uint64_t>(out, 0);  // Disk numbers.
  for (const uint64_t value : {count, count, directory_size, directory_offset}) {
    put<uint64_t>(out, value);
  }

  out += kZip64Locator;
  put<uint32_t>(out, 0);  // The disk that holds the zip64 end record.
  put<uint64_t>(out, directory_offset + directory_size);
  put<uint32_t>(out, 1);  // The number of disks.

  out += kEndRecord;
  put<uint32_t>(out, 0);  // Disk numbers.
  put<uint16_t>(out, std::min<uint64_t>(count, 0xffff));
  put<uint16_t>(out, std::min<uint64_t>(count, 0xffff));
  put<uint32_t>(out, narrowed(directory_size));
  put<uint32_t>(out, narrowed(directory_offset));
}

}  // namespace

// Appends the fields that a local header and a directory entry share. The date is fixed, so that
// the same inputs produce the same bytes.
void Builder::put_description(std::string& out, const Member& member, uint32_t checksum,
                              bool zip64) {
  constexpr uint16_t kFirstOfJanuary1980 = 0x21;
  put<uint16_t>(out, zip64 ? kZip64Version : kVersion);
  put<uint16_t>(out, member.flags);
  put<uint16_t>(out, 0);  // Stored.
  put<uint16_t>(out, 0);  // Midnight.
  put<uint16_t>(out, kFirstOfJanuary1980);
  put<uint32_t>(out, checksum);
  put<uint32_t>(out, narrowed(member.size));
  put<uint32_t>(out, narrowed(member.size));
  put<uint16_t>(out, member.name.size());
}

uint64_t Builder::add(std::string name, uint64_t size) {
  if (name.size() > 0xffff) fail(ErrorKind::unsupported, "a zip member's name is too long");
  members_.push_back({std::move(name), size, data_end_});
  const uint64_t offset = data_end_ + local_header(members_.back(), 0).size();
  data_end_ = checked_add(offset, size);
  return offset;
}

uint64_t Builder::add_copy(std::string name, const Record& record) {
  const uint64_t offset = add(std::move(name), record.size);
  if (record.size < kLeastShared || record.offset % kAlignment != 0) return offset;
  return pad_like(record.offset, offset);
}

// Moves the last member's data from `offset` to the same place within a filesystem block as
// `source_offset`, and returns the new offset.
uint64_t Builder::pad_like(uint64_t source_offset, uint64_t offset) {
  const uint64_t padding = (source_offset - offset) % kSharedBlock;
  members_.back().more_padding = padding;
  data_end_ = checked_add(data_end_, padding);
  return offset + padding;
}

uint64_t Builder::add_run(const MemberRun& run) {
  const MemberRun::Member& first = run.members.front();
  const uint64_t offset = pad_like(run.start(), add(first.name, first.data->size));
  members_.back().flags = first.flags;
  for (const MemberRun::Member& member : std::span(run.members).subspan(1)) {
    members_.push_back({.name = member.name,
                        .size = member.data->size,
                        .header_offset = offset + (member.header_offset - run.start()),
                        .flags = member.flags});
  }
  data_end_ = checked_add(offset, run.size());
  return offset;
}

uint64_t Builder::size() const {
  return data_end_ + directory(std::vector<uint32_t>(members_.size())).size();
}

Patch Builder::header(size_t member, uint32_t checksum) const {
  return {members_[member].header_offset, local_header(members_[member], checksum)};
}

Patch Builder::ending(std::span<const uint32_t> checksums) const {
  return {data_end_, directory(checksums)};
}

std::string Builder::local_header(const Member& member, uint32_t checksum) {
  std::string extra = zip64_field({member.size, member.size});
  std::string header(kLocalHeader);
  put_description(header, member, checksum, !extra.empty());

  // The padding is an extra field too, under the id that PyTorch uses.
  const uint64_t unpadded =
      member.header_offset + header.size() + 2 + member.name.size() + extra.size() + 4;
  const uint64_t padding =
      ((kAlignment - (unpadded % kAlignment)) % kAlignment) + member.more_padding;
  extra += "FB";
  put<uint16_t>(extra, padding);
  extra.append(padding, 'Z');
  put<uint16_t>(header, extra.size());
  return header + member.name + extra;
}

std::string Builder::directory(std::span<const uint32_t> checksums) const {
  std::string out;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    const std::string extra = zip64_field({member.size, member.size, member.header_offset});
    out += kDirectoryEntry;
    put<uint16_t>(out, kZip64Version);
    put_description(out, member, checksums[i], !extra.empty());
    put<uint16_t>(out, extra.size());
    out.append(10, '\0');  // No comment, the first disk, no attributes.
    put<uint32_t>(out, narrowed(member.header_offset));
    out += member.name + extra;
  }
  put_end_records(out, members_.size(), data_end_);
  const std::string_view fitting = comment.size() <= 0xffff ? std::string_view(comment) : "";
  put<uint16_t>(out, fitting.size());
  return out.append(fitting);
}

}  // namespace ckavg::zip
