#pragma once

#include <string>
#include <vector>

#include "model/layout.h"

namespace ckavg {

/// A member of a zip archive, whose data is these contents one after another.
struct ZipMember {
  std::string name;
  std::vector<Content> contents;
};

/// For formats whose loaders take every member for data, so that our record has to be the comment.
OutputFile lay_out_zip_members(const std::vector<ZipMember>& members,
                               const std::string& provenance);

/// The same for members that are files with frames of their own, such as zip archives. Their
/// `frame_range` is called twice for each range, and must give the same patches both times.
OutputFile lay_out_zip_of_files(std::vector<OutputFile> members, const std::string& provenance);

/// Our record, if that is what the comment is.
std::string provenance_in_comment(const std::string& comment);

}  // namespace ckavg
