// A TensorFlow SavedModel is a graph, saved_model.pb, with its variables in an ordinary bundle,
// variables/variables.

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/tensorflow/bundle.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

constexpr Format kSavedModelFormat = {
    .name = "saved-model", .keeps_integers = true, .has_linked_files = true};

CheckpointPtr open_saved_model(const Probe& probe, Scope scope) {
  if (!is_file(probe.path / "variables" / "variables.index")) {
    fail(ErrorKind::unsupported,
         "{} is a SavedModel with no variables. If it is frozen, its weights are constants in its "
         "graph. Average the checkpoints that it was made from",
         quote(probe.path.native()));
  }
  const auto folder = std::make_shared<PartedFolder>(probe, kSavedModelFormat, scope);
  const CheckpointPtr bundle = tensorflow::open_bare(probe.path / "variables" / "variables");
  folder->take_model(folder->add_part({.name = "variables", .checkpoint = bundle}), {""});
  for (const std::string& name : probe.names) {
    if (is_one_of(name, {"saved_model.pb", "keras_metadata.pb"})) folder->keep_file(name);
  }
  // The fingerprint holds a hash of the donor's variables, which the output would not match.
  // Loaders do not need the file.
  folder->replace_file("fingerprint.pb", "");
  folder->finish();
  return folder;
}

bool is_saved_model(const Probe& probe) {
  return probe.has("saved_model.pb") || probe.has("saved_model.pbtxt");
}

}  // namespace

const Driver kSavedModel = {.recognises = is_saved_model,
                            .open = open_saved_model,
                            .read_metadata = [](const Probe& probe) {
                              return folder_metadata(probe.path, kSavedModelFormat);
                            }};

}  // namespace ckavg::composite
