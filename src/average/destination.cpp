#include "average/destination.h"

#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/huggingface/folder_survey.h"
#include "io/input_file.h"
#include "io/staging.h"
#include "model/provenance.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

void check_spares_inputs(const fs::path& output, std::span<const CheckpointPtr> inputs) {
  const bool folder = is_folder(output);
  for (const CheckpointPtr& input : inputs) {
    std::vector<fs::path> paths = input->files;
    paths.push_back(input->path);
    for (const fs::path& path : paths) {
      // A link in the folder would be lost with it, even if its target is elsewhere.
      const bool held = folder && (is_within(path, output) ||
                                   is_within((fs::current_path() / path).parent_path(), output));
      if (!held && !same_file(path, output)) continue;
      fail(ErrorKind::usage, "the output {} {} the input {}, which would be lost. Choose another",
           quote(output.native()), same_file(path, output) ? "is" : "holds", quote(path.native()));
    }
  }
}

}  // namespace

Destination::Destination(const fs::path& output, const Layout& layout,
                         std::span<const CheckpointPtr> inputs, bool overwrite)
    : path_(output) {
  std::error_code error;
  const fs::file_status status = fs::status(output, error);
  if (status.type() == fs::file_type::none) fail_system("write", output.native(), error.value());
  if (!layout.is_folder() && (fs::is_directory(status) || !output.has_filename())) {
    fail(ErrorKind::usage, "the output {} is a folder, but this average is one file. Name the file",
         quote(output.native()));
  }
  if (!fs::exists(status)) return;
  if (fs::is_other(status)) {
    fail(ErrorKind::usage, "the output {} is a device or a pipe, and must be a file or a folder",
         quote(output.native()));
  }
  check_spares_inputs(output, inputs);
  if (fs::is_directory(status)) check_folder(layout, overwrite);
}

void Destination::check_folder(const Layout& layout, bool overwrite) {
  if (is_within(fs::current_path(), path_)) {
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
  for (const OutputFile& file : layout.files) {
    written.emplace(file.name);
    written_folders.insert(fs::path(file.name).parent_path());
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    const fs::path name = entry.path().lexically_relative(path_);
    if ((entry.is_directory() && !entry.is_symlink()) || ours.contains(name)) continue;
    const bool shadows =
        written.contains(name) || (written_folders.contains(name.parent_path()) &&
                                   huggingface::is_weight_file(name.filename().native()));
    (shadows ? replaced_ : added_).push_back(name.string());
  }
}

std::vector<std::string> Destination::warnings() const {
  if (replaced_.empty()) return {};
  return {fmt::format("replacing {} removes files that were added to it: {}", quote(path_.native()),
                      quote_some(replaced_))};
}

void Destination::carry_over(const fs::path& staged) const {
  for (const std::string& name : added_) {
    create_folders((staged / name).parent_path(), false);
    std::error_code error;
    fs::create_hard_link(path_ / name, staged / name, error);
    if (error) fs::copy(path_ / name, staged / name, fs::copy_options::copy_symlinks, error);
    if (error) fail_system("keep", (path_ / name).native(), error.value());
  }
}

}  // namespace ckavg
