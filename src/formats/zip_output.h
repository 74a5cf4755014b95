// Lays out outputs that are zip archives, with ckavg's provenance record in the archive's comment.
#pragma once

#include <string>
#include <vector>

#include "model/layout.h"

namespace ckavg {

/// A member of a zip archive. The member's data is the concatenation of `contents`.
struct ZipMember {
  std::string name;
  std::vector<Content> contents;
};

/// Lays out a zip of `members`. The provenance goes in the comment, because the loaders of these
/// formats treat every member as data.
OutputFile lay_out_zip_members(const std::vector<ZipMember>& members,
                               const std::string& provenance);

/// Like `lay_out_zip_members`, for members that have headers and trailers of their own, such as
/// nested zip archives. A member's `frame_range` is called twice for each range, and must return
/// the same patches both times.
OutputFile lay_out_zip_of_files(std::vector<OutputFile> members, const std::string& provenance);

/// Returns the provenance record in a zip's comment, or an empty string if the comment has none.
std::string provenance_in_comment(const std::string& comment);

}  // namespace ckavg
