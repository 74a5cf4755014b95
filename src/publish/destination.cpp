#include "publish/destination.h"

#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "store/files.h"
#include "store/local/staging.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

void check_spares_inputs(const fs::path& output, const std::vector<fs::path>& inputs) {
  const bool folder = is_folder(output);
  for (const fs::path& path : inputs) {
    // A link in the folder would be lost with it, even if its target is elsewhere.
    const bool held = folder && (is_within(path, output) ||
                                 is_within(absolute_normal(path).parent_path(), output));
    if (!held && !same_file(path, output)) continue;
    fail(ErrorKind::usage, "the output {} {} the input {}, which would be lost. Choose another",
         quote(output.native()), same_file(path, output) ? "is" : "holds", quote(path.native()));
  }
}

}  // namespace

Destination::Destination(const fs::path& output, const std::vector<std::string>& names,
                         const std::vector<fs::path>& inputs, bool overwrite)
    : path_(output) {
  std::error_code error;
  const fs::file_status status = fs::status(output, error);
  if (status.type() == fs::file_type::none) fail_system("write", output.native(), error.value());
  if (names.empty() && (fs::is_directory(status) || !output.has_filename())) {
    fail(ErrorKind::usage, "the output {} is a folder, but this average is one file. Name the file",
         quote(output.native()));
  }
  if (!fs::exists(status)) return;
  if (fs::is_other(status)) {
    fail(ErrorKind::usage, "the output {} is a device or a pipe, and must be a file or a folder",
         quote(output.native()));
  }
  check_spares_inputs(output, inputs);
  if (fs::is_directory(status)) check_folder(names, overwrite);
}

void Destination::check_folder(const std::vector<std::string>& names, bool overwrite) {
  std::error_code is_deleted;
  const fs::path working_folder = fs::current_path(is_deleted);
  if (!is_deleted && is_within(working_folder, path_)) {
    fail(
        ErrorKind::usage,
        "the output {} is or holds the current folder, and would be replaced whole. Name a new one",
        quote(path_.native()));
  }
  // A link to a folder often leads to a larger disk, so it is followed.
  if (fs::is_symlink(path_) || !path_.has_filename()) path_ = resolved(path_);
  if (overwrite || list_folder(path_).empty()) return;
  const std::string earlier = read_folder_provenance(path_);
  if (earlier.empty()) {
    fail(
        ErrorKind::usage,
        "the output {} is a folder that ckavg did not write. Choose another, or add --overwrite to "
        "replace it and all that it holds",
        quote(path_.native()));
  }

  const std::vector<std::string> listed = listed_files(earlier);
  std::set<fs::path> ours(listed.begin(), listed.end());
  ours.emplace(kProvenanceFile);
  std::set<fs::path> written;
  std::set<fs::path> written_folders;
  for (const fs::path name : names) {
    written.insert(name);
    written_folders.insert(name.parent_path());
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    const fs::path name = entry.path().lexically_relative(path_);
    if ((entry.is_directory() && !entry.is_symlink()) || ours.contains(name)) continue;
    const bool shadows = written.contains(name) || (written_folders.contains(name.parent_path()) &&
                                                    is_weight_file(name.filename().native()));
    (shadows ? replaced_ : added_).push_back(name.string());
  }
}

Diagnostics Destination::diagnostics() const {
  Diagnostics found;
  if (!replaced_.empty()) {
    found.add(Code::added_files_removed, "replacing {} removes files that were added to it: {}",
              quote(path_.native()), quote_some(replaced_));
  }
  return found;
}

void Destination::carry_over(const fs::path& staged) const {
  for (const std::string& name : added_) link_or_copy(path_ / name, staged / name);
}

}  // namespace ckavg
