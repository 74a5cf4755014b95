#include "publish/destination.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "publish/earlier_output.h"
#include "store/files.h"

namespace ckavg {
namespace {

constexpr const char* kForeignFolder = "is a folder that ckavg did not write";

// Whether `output` is a folder that directly holds files, but no provenance record of ckavg's.
bool is_plainly_foreign(const Location& output) {
  return is_folder(output) && !is_taken(output / kProvenanceFile) &&
         !std::ranges::all_of(store_of(output).list(output), &Listed::is_folder);
}

// The files of the new output. Decides which files that others added to the old output folder
// cannot stay beside them.
class NewFiles {
 public:
  explicit NewFiles(const std::vector<std::string>& names) : files_(names.begin(), names.end()) {
    for (const Location& file : files_) folders_.insert(file.parent_path());
  }

  // Whether `added` is a weight file in a folder that gets new files, where a loader might take it
  // in place of the average, or has a path that collides with a new file's.
  [[nodiscard]] bool clash_with(const Location& added) const {
    if (is_weight_file(added.filename().native()) && folders_.contains(added.parent_path())) {
      return true;
    }
    const auto next = files_.lower_bound(added);
    return (next != files_.end() && starts_with(*next, added)) ||
           (next != files_.begin() && starts_with(added, *std::prev(next)));
  }

 private:
  std::set<Location> files_;
  std::set<Location> folders_;
};

}  // namespace

Destination::Destination(Location output, Publication publication, const RunOptions& options)
    : path_(std::move(output)), publication_(std::move(publication)), options_(options) {
  check_kind();
  const auto refuse = [&](std::string_view objection) {
    fail(ErrorKind::usage, "the output {} {}. Choose another, or add --overwrite to replace it{}",
         quote(path_.native()), objection, is_folder(path_) ? " and all that it holds" : "");
  };
  // Refuse someone else's folder before taking a snapshot, since it may hold a million files.
  if (!publication_.overwrite && !publication_.is_expendable && is_plainly_foreign(path_)) {
    refuse(kForeignFolder);
  }
  store_of(path_).check_writable(path_, form());
  at_first_ = snapshot_of(path_);
  examine_until_stable(at_first_);
  if (!objection_.empty()) refuse(objection_);
}

void Destination::check_kind() {
  const Status status = status_of(path_);
  const bool is_a_folder = status.kind == Status::Kind::folder;
  if (form() == Form::file && (is_a_folder || !path_.has_filename())) {
    fail(ErrorKind::usage, "the output {} is a folder, but this average is one file. Name the file",
         quote(path_.native()));
  }
  if (status.kind == Status::Kind::other) {
    fail(ErrorKind::usage, "the output {} is a device or a pipe, and must be a file or a folder",
         quote(path_.native()));
  }
  if (status.kind != Status::Kind::absent) check_no_input_is_replaced();
  if (const std::optional<Location> here = working_folder();
      is_a_folder && here && is_within(*here, path_)) {
    fail(
        ErrorKind::usage,
        "the output {} is or holds the current folder, and would be replaced whole. Name a new one",
        quote(path_.native()));
  }
  // Follow a link to a folder, since such a link often leads to a larger disk.
  if (is_a_folder && (status.is_link || place_of(path_).filename() != path_.filename())) {
    path_ = resolved(path_);
  }
}

void Destination::check_no_input_is_replaced() const {
  const bool folder = is_folder(path_);
  for (const Location& input : publication_.inputs) {
    // A link in the folder would be lost with it, even if its target is elsewhere.
    const bool held = folder && (is_within(input, path_) ||
                                 is_within(absolute_normal(input).parent_path(), path_));
    if (!held && !same_file(input, path_)) continue;
    fail(ErrorKind::usage, "the output {} {} the input {}, which would be lost. Choose another",
         quote(path_.native()), same_file(input, path_) ? "is" : "holds", quote(input.native()));
  }
}

// Calls `examine`, and repeats it if the folder changed meanwhile. A folder on a server changes
// file by file while another writer replaces it. A file that vanishes or contradicts the provenance
// record at such a time says nothing about what may be replaced.
void Destination::examine_until_stable(Snapshot files) {
  const bool changes_by_file = store_of(path_).is_remote() && !files.contains("");
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const auto has_moved_on = [&] {
      return changes_by_file && (files = snapshot_of(path_)) != seen_;
    };
    try {
      examine(files);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::io || is_no_fault_of_the_file(error)) throw;
      if (has_moved_on()) continue;
      throw;
    }
    if (objection_.empty() || !has_moved_on()) return;
  }
  fail_as_contended(path_);
}

// Decides whether `files` may be replaced, and sets `seen_`, `kept_`, `moves_` and `objection_`.
void Destination::examine(Snapshot files) {
  seen_ = std::move(files);
  kept_.clear();
  moves_.clear();
  objection_.clear();
  if (seen_.empty()) return;
  const auto& is_expendable = publication_.is_expendable;
  if (is_expendable && !publication_.overwrite && !is_expendable(path_)) {
    objection_ = "is not ckavg's to replace";
  } else {
    objection_ = seen_.contains("") ? objection_to_file() : objection_to_folder();
  }
  if (is_expendable && !objection_.empty()) {
    plan_to_set_aside(path_, path_.parent_path() / path_.stem(), path_.extension(),
                      std::exchange(objection_, ""));
  }
}

std::string Destination::objection_to_file() const {
  const Version& now = seen_.at("");
  if (publication_.overwrite || (now.is_link && !is_file(path_))) return {};
  if (form() == Form::folder) return "is a file, but this average is a folder";
  // Naming an existing file as the output permits replacing that file, but not a file that was
  // saved there later.
  const auto first = at_first_.find("");
  const bool is_as_at_first =
      first != at_first_.end() && first->second.size == now.size &&
      (now.hash.empty() ? first->second.modified == now.modified : first->second.hash == now.hash);
  return is_as_at_first || is_own_output(path_) ? "" : "was written by another program";
}

std::string Destination::objection_to_folder() {
  if (form() == Form::file) return "has become a folder";
  const bool overwrite = publication_.overwrite;
  const EarlierOutput earlier = examine_earlier_output(
      path_, seen_, publication_.reads_earlier_output && !overwrite, options_);
  const NewFiles new_files(publication_.names);
  std::vector<std::string> clashing;
  for (const std::string& name : earlier.added) {
    if (overwrite && at_first_.contains(name)) continue;
    (new_files.clash_with(name) ? clashing : kept_).push_back(name);
  }
  if (overwrite) return {};
  if (!earlier.has_record && !at_first_.empty()) return kForeignFolder;
  if (!earlier.changed.empty()) {
    return "has files that have changed since ckavg wrote them: " + quote_some(earlier.changed);
  }
  // If ckavg's weights are gone and others are in their place, a different model was saved here.
  // Its files are not mere additions, and must not be set aside.
  const auto has_nowhere_to_go = [&](const std::string& name) {
    return new_files.clash_with(name + ".kept-1");
  };
  if (!clashing.empty() && (!earlier.has_record || earlier.lacks_weights ||
                            std::ranges::any_of(clashing, has_nowhere_to_go))) {
    return "has files that ckavg did not write, and would displace: " + quote_some(clashing);
  }
  for (const std::string& name : clashing) {
    plan_to_set_aside(path_ / name, path_ / name, "",
                      "was added, and would hide a file of the average");
  }
  return {};
}

void Destination::plan_to_set_aside(const Location& from, const std::string& stem,
                                    const std::string& suffix, const std::string& reason) {
  Location to;
  for (int number = 1; to.empty() || is_taken(to); ++number) {
    to = fmt::format("{}.kept-{}{}", stem, number, suffix);
  }
  moves_.emplace_back(from, to);
  diagnostics_.add(Code::set_aside, "{} {}, so it is kept as {}", quote(from.native()), reason,
                   quote(base_name(to)));
  if (options_.strict) refuse_warnings(diagnostics_.allowing(options_.allow));
}

void Destination::move_obstacles_aside() {
  // If a move fails because its target name was taken meanwhile, the new snapshot shows that.
  for (const auto& [from, to] : moves_) std::ignore = store_of(from).move(from, to);
  examine_until_stable(snapshot_of(path_));
}

std::unique_ptr<Draft> Destination::begin() {
  // AWS does not complete an upload whose key was deleted after the upload began.
  if (form() == Form::file && !moves_.empty() && store_of(path_).is_remote()) {
    move_obstacles_aside();
  }
  std::unique_ptr<Draft> draft = store_of(path_).begin(path_, form(), options_.fsync);
  draft->turn_of = publishing_turn;
  return draft;
}

void Destination::warn_if_unguarded() {
  if (store_of(path_).heeds_conditions(path_)) return;
  diagnostics_.add(
      Code::unguarded,
      "the server of {} does not heed conditions on writes, so two programs that write "
      "there at once can overwrite each other. For Google Cloud Storage, use gs://",
      quote(path_.native()));
}

void Destination::publish(Draft& draft) {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (!objection_.empty()) {
      fail(ErrorKind::io, "the output {} changed meanwhile, and is left as it is: it {}",
           quote(path_.native()), objection_);
    }
    if (moves_.empty() && draft.commit(seen_, kept_)) {
      warn_if_unguarded();
      return;
    }
    move_obstacles_aside();
  }
  fail_as_contended(path_);
}

}  // namespace ckavg
