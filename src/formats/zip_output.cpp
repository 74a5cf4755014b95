#include "formats/zip_output.h"

#include <algorithm>
#include <mutex>

#include "codec/zip.h"

namespace ckavg {
namespace {

constexpr std::string_view kCommentStart = "ckavg ";

// Produces each member's local header as soon as the checksums of all that member's ranges are
// known.
class Framer {
 public:
  zip::Builder builder;

  void add(const ZipMember& member, OutputFile& file) {
    uint64_t size = 0;
    for (const Content& content : member.contents) size += size_of(content);
    uint64_t offset = builder.add(member.name, size);
    members_.push_back({file.ranges.size(), member.contents.size(), member.contents.size()});
    checksums_.push_back(0);
    for (const Content& content : member.contents) {
      ranges_.push_back({members_.size() - 1, size_of(content)});
      file.ranges.push_back({offset, content, Crc::crc32});
      offset += size_of(content);
    }
  }

  std::vector<Patch> frame(size_t range, uint32_t checksum) {
    const std::scoped_lock lock(mutex_);
    ranges_[range].checksum = checksum;
    const size_t number = ranges_[range].member;
    Member& member = members_[number];
    if (--member.ranges_left > 0) return {};
    for (const Run& run : std::span(ranges_).subspan(member.first_range, member.range_count)) {
      checksums_[number] = concatenate(Crc::crc32, checksums_[number], run.checksum, run.size);
    }
    return {builder.header(number, checksums_[number])};
  }

  [[nodiscard]] Patch ending() const { return builder.ending(checksums_); }

 private:
  struct Member {
    size_t first_range;
    size_t range_count;
    size_t ranges_left;
  };
  struct Run {
    size_t member;
    uint64_t size;
    uint32_t checksum = 0;
  };

  std::mutex mutex_;
  std::vector<Member> members_;
  std::vector<Run> ranges_;
  std::vector<uint32_t> checksums_;
};

// Returns the CRC32 of a whole file, from the known checksums of its ranges. Every byte outside the
// ranges comes from `patches` or is zero.
uint32_t checksum_of_file(const OutputFile& file, const std::vector<Patch>& patches) {
  ChecksumLedger ledger(Crc::crc32, file.size);
  for (const Range& range : file.ranges) {
    if (size_of(range.content) > 0)
      ledger.add_known(range.offset, size_of(range.content), range.checksum);
  }
  for (const Patch& patch : patches) ledger.add(patch.offset, patch.bytes);
  for (const auto& [offset, size] : ledger.gaps()) ledger.add(offset, std::string(size, '\0'));
  return ledger.total().value_or(0);
}

// Output files that become consecutive members of one zip archive.
struct NestedFiles {
  zip::Builder builder;
  std::vector<OutputFile> members;
  std::vector<uint64_t> starts;
  // For each range of the archive: the member, and the range's index within that member.
  std::vector<std::pair<size_t, size_t>> ranges;

  [[nodiscard]] std::vector<Patch> moved(std::vector<Patch> patches, size_t member) const {
    for (Patch& patch : patches) patch.offset += starts[member];
    return patches;
  }

  [[nodiscard]] std::vector<Patch> frame_range(size_t number, uint32_t checksum) const {
    const auto [member, own] = ranges[number];
    if (!members[member].frame_range) return {};
    Range range = members[member].ranges[own];
    range.checksum = checksum;
    return members[member].frame_range(own, range);
  }

  std::vector<Patch> frame(const OutputFile& archive, const Layout& all) {
    std::vector<std::vector<Patch>> written(members.size());
    for (size_t i = 0; i < ranges.size(); ++i) {
      const auto [member, own] = ranges[i];
      members[member].ranges[own].checksum = archive.ranges[i].checksum;
      std::ranges::move(frame_range(i, archive.ranges[i].checksum),
                        std::back_inserter(written[member]));
    }
    std::vector<Patch> patches;
    std::vector<uint32_t> checksums;
    for (size_t i = 0; i < members.size(); ++i) {
      const OutputFile& member = members[i];
      const std::vector<Patch> own =
          member.frame ? member.frame(member, all) : std::vector<Patch>();
      std::ranges::copy(own, std::back_inserter(written[i]));
      std::ranges::move(moved(own, i), std::back_inserter(patches));
      checksums.push_back(checksum_of_file(member, written[i]));
      patches.push_back(builder.header(i, checksums.back()));
    }
    patches.push_back(builder.ending(checksums));
    return patches;
  }
};

}  // namespace

OutputFile lay_out_zip_of_files(std::vector<OutputFile> members, const std::string& provenance) {
  const auto nested = std::make_shared<NestedFiles>();
  if (!provenance.empty()) nested->builder.comment = std::string(kCommentStart) + provenance;
  nested->members = std::move(members);
  OutputFile file;
  for (size_t i = 0; i < nested->members.size(); ++i) {
    const OutputFile& member = nested->members[i];
    const uint64_t start =
        nested->starts.emplace_back(nested->builder.add(member.name, member.size));
    for (size_t own = 0; own < member.ranges.size(); ++own) {
      nested->ranges.emplace_back(i, own);
      file.ranges.push_back(
          {start + member.ranges[own].offset, member.ranges[own].content, Crc::crc32});
    }
  }
  file.size = nested->builder.size();
  file.frame_range = [nested](size_t number, const Range& range) {
    return nested->moved(nested->frame_range(number, range.checksum), nested->ranges[number].first);
  };
  file.frame = [nested](const OutputFile& self, const Layout& all) {
    return nested->frame(self, all);
  };
  return file;
}

OutputFile lay_out_zip_members(const std::vector<ZipMember>& members,
                               const std::string& provenance) {
  OutputFile file;
  const auto framer = std::make_shared<Framer>();
  if (!provenance.empty()) framer->builder.comment = std::string(kCommentStart) + provenance;
  for (const ZipMember& member : members) framer->add(member, file);
  file.size = framer->builder.size();
  file.frame_range = [framer](size_t number, const Range& range) {
    return framer->frame(number, range.checksum);
  };
  file.frame = [framer](const OutputFile& /*self*/, const Layout& /*all*/) {
    return std::vector{framer->ending()};
  };
  return file;
}

std::string provenance_in_comment(const std::string& comment) {
  return comment.starts_with(kCommentStart) ? comment.substr(kCommentStart.size()) : "";
}

}  // namespace ckavg
