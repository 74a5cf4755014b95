#include <algorithm>
#include <array>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "codec/zip.h"
#include "store/fetch.h"

namespace ckavg::zip {
namespace {

constexpr uint64_t kHeaderSize = 30;

void expect_signature(ByteReader& in, std::string_view signature, std::string_view what) {
  if (in.take(signature.size()) != signature) {
    fail(ErrorKind::corrupt, "the zip archive is damaged: {} is not where it should be", what);
  }
}

void apply_zip64_field(std::string_view extra_fields, const std::array<uint64_t*, 3>& values) {
  ByteReader fields(extra_fields, "a zip entry's extra field");
  while (fields.remaining() >= 4) {
    const auto id = fields.read<uint16_t>();
    ByteReader field(fields.take(fields.read<uint16_t>()), "a zip64 field");
    if (id != kZip64Field) continue;
    for (uint64_t* value : values) {
      if (*value == kSeeZip64) *value = field.read<uint64_t>();
    }
  }
}

}  // namespace

std::string_view first_name(std::string_view head) {
  if (!head.starts_with(kLocalHeader) || head.size() < kHeaderSize) return {};
  return head.substr(kHeaderSize, ByteReader(head.substr(26), "a zip header").read<uint16_t>());
}

Reader::Reader(SourcePtr source, uint64_t start, uint64_t size)
    : source_(std::move(source)), start_(start), size_(size) {
  source_->check_range(start, size);
  // Finding and reading the directory takes three dependent reads, so prefetch the end of the file.
  // Most directories fit in 128 KiB.
  const uint64_t tail = size == source_->size() ? std::min(size, uint64_t{128} << 10U) : 0;
  const Fetch ending({{source_.get(), start + size - tail, tail}});
  const Directory directory = find_directory();
  check_range(directory.offset, directory.size);
  limits::kIndexBytes.check(directory.size);
  limits::kTensors.check(directory.count);
  directory_ = read(directory.offset, directory.size);
  ByteReader in(directory_, "the zip directory");
  uint64_t stored = 0;
  for (uint64_t i = 0; i < directory.count; ++i) {
    Entry entry = read_entry(in);
    if (entry.name.ends_with('/')) continue;
    if (!entries_.empty()) entries_.back().next_offset = entry.header_offset;
    entry.next_offset = directory.offset;
    stored = checked_add(stored, entry.stored_size);
    names_.push_back(entry.name);
    entries_.push_back(std::move(entry));
  }
  // Members that overlap could otherwise evade the limit on inflation.
  if (stored > size_) {
    fail(ErrorKind::corrupt, "the zip archive is damaged: it has {}, but its members claim {}",
         count_of(size_, "byte"), stored);
  }
  deduces_ = !entries_.empty() && is_packed_by_pytorch(entries_.front());
  std::ranges::sort(entries_, {}, &Entry::name);
  const auto twice = std::ranges::adjacent_find(entries_, {}, &Entry::name);
  if (twice != entries_.end()) {
    fail(ErrorKind::corrupt, "the zip archive has two records called {}", quote(twice->name));
  }
}

RecordPtr Reader::find(std::string_view name) {
  const auto entry = std::ranges::lower_bound(entries_, name, {}, &Entry::name);
  if (entry == entries_.end() || entry->name != name) return nullptr;
  if (!entry->record) entry->record = locate(*entry);
  return entry->record;
}

Reader::Entry Reader::read_entry(ByteReader& in) {
  expect_signature(in, kDirectoryEntry, "a directory entry");
  Entry entry;
  in.take(4);  // Versions.
  entry.flags = in.read<uint16_t>();
  entry.method = in.read<uint16_t>();
  in.take(4);  // Time and date.
  entry.checksum = in.read<uint32_t>();
  entry.stored_size = in.read<uint32_t>();
  entry.size = in.read<uint32_t>();
  const auto name_size = in.read<uint16_t>();
  const auto extra_size = in.read<uint16_t>();
  const auto comment_size = in.read<uint16_t>();
  in.take(8);  // Disk and attributes.
  entry.header_offset = in.read<uint32_t>();
  entry.name = in.take(name_size);
  apply_zip64_field(in.take(extra_size), {&entry.size, &entry.stored_size, &entry.header_offset});
  in.take(comment_size);
  return entry;
}

void Reader::check_range(uint64_t offset, uint64_t count) const {
  if (checked_add(offset, count) <= size_) return;
  fail(ErrorKind::corrupt, "the zip archive is damaged: it has {}, but refers to byte {}",
       count_of(size_, "byte"), offset + count);
}

std::string Reader::read(uint64_t offset, uint64_t count) const {
  check_range(offset, count);
  return source_->read(start_ + offset, count);
}

Reader::Directory Reader::find_directory() {
  constexpr uint64_t kEndSize = 22;
  constexpr uint64_t kLocatorSize = 20;
  // The end record is last, unless a comment of up to 64 KiB follows it.
  for (const uint64_t comment_room : {0U, 0xffffU}) {
    const uint64_t tail_size = std::min(size_, kLocatorSize + kEndSize + comment_room);
    if (tail_size < kEndSize) break;
    const std::string tail = read(size_ - tail_size, tail_size);
    const size_t end = tail.rfind(kEndRecord, tail_size - kEndSize);
    if (end == std::string::npos || (comment_room == 0 && end != tail_size - kEndSize)) continue;
    const std::string_view view = tail;
    comment_ = view.substr(end + kEndSize);
    if (end >= kLocatorSize && view.substr(end - kLocatorSize).starts_with(kZip64Locator)) {
      return read_zip64_end(ByteReader(view.substr(end - 12), "the locator").read<uint64_t>());
    }
    ByteReader in(view.substr(end + 10), "the zip end record");
    return {in.read<uint16_t>(), in.read<uint32_t>(), in.read<uint32_t>()};
  }
  fail(ErrorKind::corrupt,
       "it starts as a zip archive, but is truncated: its {} do not end in a directory. Was its "
       "save or download cut short?",
       count_of(size_, "byte"));
}

Reader::Directory Reader::read_zip64_end(uint64_t offset) const {
  const std::string bytes = read(offset, 56);
  ByteReader in(bytes, "the zip64 end record");
  expect_signature(in, kZip64EndRecord, "the zip64 end record");
  in.take(28);  // Its size, versions, disks and this disk's count.
  return {in.read<uint64_t>(), in.read<uint64_t>(), in.read<uint64_t>()};
}

// Deduces the offset of a member's data without reading the local header, by counting back from the
// next member's header. Returns nullopt unless the result is aligned and lies just after the
// member's own header.
std::optional<uint64_t> Reader::deduce_data(const Entry& entry) {
  constexpr uint64_t kMostExtraBytes = 32 + Builder::kAlignment;
  if (entry.header_offset > entry.next_offset) return std::nullopt;
  const uint64_t room = entry.next_offset - entry.header_offset;
  const uint64_t least = kHeaderSize + entry.name.size() + entry.stored_size;
  for (const uint64_t descriptor : {0U, 16U, 24U}) {
    if ((descriptor > 0) != ((entry.flags & kHasDescriptor) != 0)) continue;
    if (room < least + descriptor || room - least - descriptor > kMostExtraBytes) continue;
    const uint64_t offset = entry.next_offset - descriptor - entry.stored_size;
    if (offset % Builder::kAlignment == 0) return offset;
  }
  return std::nullopt;
}

// PyTorch pads each local header with an extra field that has the id "FB".
bool Reader::is_packed_by_pytorch(const Entry& first) const {
  const std::optional<uint64_t> deduced = deduce_data(first);
  if (!deduced || read_header(first) != *deduced) return false;
  const uint64_t extra = first.header_offset + kHeaderSize + first.name.size();
  return *deduced >= extra + 2 && read(extra, 2) == "FB";
}

void Reader::read_headers_at_once(std::span<Entry* const> entries) const {
  std::vector<Span> spans;
  for (const Entry* entry : entries) {
    if (!entry->header.empty()) continue;
    spans.push_back(
        {source_.get(), start_ + entry->header_offset, kHeaderSize + entry->name.size()});
  }
  const Fetch fetch(std::move(spans));
  for (Entry* entry : entries) {
    if (!entry->header.empty()) continue;
    entry->header = read(entry->header_offset, kHeaderSize + entry->name.size());
  }
}

uint64_t Reader::find_data(const Entry& entry) {
  std::optional<uint64_t> offset = deduces_ ? deduce_data(entry) : std::nullopt;
  if (!offset && source_->is_slow() && !std::exchange(has_read_headers_, true)) {
    std::vector<Entry*> unknown;
    for (Entry& other : entries_) {
      if (!deduces_ || !deduce_data(other)) unknown.push_back(&other);
    }
    read_headers_at_once(unknown);
  }
  if (!offset) offset = read_header(entry);
  check_range(*offset, entry.stored_size);
  return start_ + *offset;
}

// Checks a member's local header, and returns the offset of the data within the archive.
uint64_t Reader::read_header(const Entry& entry) const {
  const std::string header = entry.header.empty()
                                 ? read(entry.header_offset, kHeaderSize + entry.name.size())
                                 : entry.header;
  ByteReader in(header, "a zip header");
  expect_signature(in, kLocalHeader, "a member's header");
  in.take(22);
  const auto name_size = in.read<uint16_t>();
  const auto extra_size = in.read<uint16_t>();
  if (in.take(name_size) != entry.name) {
    fail(ErrorKind::corrupt, "the zip archive is damaged: the header of {} has another name",
         quote(entry.name));
  }
  return entry.header_offset + kHeaderSize + name_size + extra_size;
}

RecordPtr Reader::locate(const Entry& entry) {
  constexpr uint16_t kEncrypted = 1;
  constexpr uint16_t kStored = 0;
  constexpr uint16_t kDeflated = 8;
  if ((entry.flags & kEncrypted) != 0 || (entry.method != kStored && entry.method != kDeflated)) {
    fail(ErrorKind::unsupported,
         "{} is encrypted, or compressed with something other than deflate. Zip it again",
         quote(entry.name));
  }
  Record record{.source = source_,
                .name = std::string(entry.name),
                .offset = find_data(entry),
                .size = entry.stored_size};
  if (entry.method == kDeflated) {
    record.source = decoded_.open(record, Compression::deflate, entry.size);
    record.offset = 0;
    record.size = entry.size;
  } else if (entry.size != entry.stored_size) {
    fail(ErrorKind::corrupt,
         "the zip archive is damaged: {} has two sizes, though it is not compressed",
         quote(entry.name));
  }
  record.crc = entry.checksum == 0 ? Crc::none : Crc::crc32;
  record.checksum = entry.checksum;
  return std::make_shared<Record>(std::move(record));
}

// Whether a member is stored as PyTorch or the Builder stores one: aligned, with a checksum, and
// with nothing but a descriptor before the next header.
bool Reader::can_be_in_run(const Entry& entry) const {
  const Record& data = *entry.record;
  if (data.source != source_ || data.offset % Builder::kAlignment != 0 ||
      (data.crc == Crc::none && data.size > 0)) {
    return false;
  }
  const uint64_t descriptor = start_ + entry.next_offset - (data.offset + data.size);
  if (entry.flags == (kUtf8Name | kHasDescriptor)) return descriptor == 16 || descriptor == 24;
  return entry.flags == kUtf8Name && descriptor == 0;
}

MemberRun Reader::make_run(std::span<Entry* const> entries) const {
  read_headers_at_once(entries);
  MemberRun run;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = *entries[i];
    const Record& data = *entry.record;
    // A loader finds the data by the header, so a copy of a damaged header would mislead the
    // loader.
    if (start_ + read_header(entry) != data.offset) {
      fail(ErrorKind::corrupt, "the zip archive is damaged: the header of {} has a wrong size",
           quote(entry.name));
    }
    const uint64_t end = data.offset + data.size;
    const uint64_t next =
        i + 1 < entries.size() ? entries[i + 1]->record->offset : start_ + entry.next_offset;
    run.members.push_back({.name = std::string(entry.name),
                           .flags = entry.flags,
                           .header_offset = start_ + entry.header_offset,
                           .data = entry.record,
                           .gap = std::make_shared<Record>(
                               Record{.source = source_, .offset = end, .size = next - end})});
  }
  return run;
}

std::vector<MemberRun> Reader::find_runs(const std::unordered_set<const Record*>& records,
                                         uint64_t least_size) {
  std::vector<Entry*> usable;
  for (Entry& entry : entries_) {
    if (entry.record && records.contains(entry.record.get()) && can_be_in_run(entry)) {
      usable.push_back(&entry);
    }
  }
  std::ranges::sort(usable, {}, &Entry::header_offset);
  std::vector<MemberRun> runs;
  for (size_t first = 0, end = 1; first < usable.size(); first = end++) {
    while (end < usable.size() && usable[end - 1]->next_offset == usable[end]->header_offset) ++end;
    if (start_ + usable[end - 1]->next_offset - usable[first]->record->offset < least_size)
      continue;
    runs.push_back(in_file(
        source_->label(), [&] { return make_run(std::span(usable).subspan(first, end - first)); }));
  }
  return runs;
}

}  // namespace ckavg::zip
