#include "formats/zip_output.h"

#include <mutex>

#include "codec/zip.h"

namespace ckavg {
namespace {

constexpr std::string_view kCommentStart = "ckavg ";

// Writes each member's header as soon as the last of its ranges has its checksum.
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

}  // namespace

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
