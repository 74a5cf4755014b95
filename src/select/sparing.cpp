#include "select/sparing.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "select/name_fields.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Returns whether `name` looks like one of the run's own checkpoints: it has a step or an epoch, is
// numbered like another entry of `run`, or has no number but a word such as "best" or "last".
bool is_named_as_member(const std::string& name, const std::vector<Listed>& run) {
  const NameFields own = split_name(name);
  if (own.fields.empty() && own.scores.empty()) return own.has_marker_word;
  const auto is_progress = [](const Field& field) {
    return field.role == Field::Role::epoch || field.role == Field::Role::step;
  };
  const auto is_named_alike = [&](const Listed& other) {
    const NameFields theirs = split_name(other.name);
    return other.name != name && theirs.shape == own.shape &&
           theirs.has_marker_word == own.has_marker_word;
  };
  return std::ranges::any_of(own.fields, is_progress) || std::ranges::any_of(run, is_named_alike);
}

// For a checkpoint with no provenance record, returns whether that absence shows that ckavg did not
// write it. A file in a format that cannot hold the record may well be an earlier output.
bool is_surely_no_output(const Location& checkpoint) {
  try {
    return read_metadata(checkpoint).has_room_for_provenance;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return true;
  }
}

void check_spares(const Location& entry, const std::vector<Listed>& run, const Location& output,
                  bool overwrite) {
  const NameFields name = split_name(entry.filename().native());
  if (name.says_average || is_own_output(entry)) return;
  const bool is_checkpoint = looks_like_checkpoint(entry) || looks_like_checkpoint(output);
  if (is_named_as_member(entry.filename(), run) &&
      (is_checkpoint || is_checkpoint_suffix(name.suffix))) {
    fail(ErrorKind::usage,
         "the output {} would replace {}, which is one of the run's checkpoints. Choose another",
         quote(output.native()), quote(entry.native()));
  }
  if (!overwrite && same_file(entry, output) && is_checkpoint && is_surely_no_output(entry)) {
    fail(
        ErrorKind::usage,
        "the output {} is a checkpoint in the run that ckavg did not write. Choose another, or add "
        "--overwrite to replace it",
        quote(output.native()));
  }
}

}  // namespace

void check_spares_run(const Choice& choice, const Location& output, bool overwrite) {
  if (choice.is_listed || !is_taken(output) || is_own_output(output)) return;
  std::set<Location> folders;
  if (!choice.run.empty()) folders.insert(choice.run);
  for (const Choice::Input& input : choice.inputs)
    folders.insert(place_of(input.path).parent_path());
  // A link to a folder is followed when it is written, and a link to a file is replaced.
  const Location place = is_folder(output) ? resolved(output) : place_of(output);
  for (const Location& folder : folders) {
    const Location home = resolved(folder);
    const std::vector<Listed> run = store_of(folder).list(folder);
    for (const Listed& item : run) {
      const Location named = home / item.name;
      const Location target = item.is_link ? resolved(named) : named;
      if (place == named || starts_with(place, target) || starts_with(target, place)) {
        check_spares(folder / item.name, run, output, overwrite);
      }
    }
  }
}

}  // namespace ckavg
