// SpeechBrain saves a folder with CKPT.yaml, and a file NAME.ckpt for each object that the recipe
// A module's file is a bare state dict. Other files hold an optimizer, a scheduler or plain text.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/open.h"
#include "model/weight_keys.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

constexpr Format kSpeechBrainFormat = {.name = "speechbrain", .loads_only_whole = true};
constexpr const char* kNotes = "CKPT.yaml";

Metadata read_speechbrain_metadata(const Probe& probe) {
  Metadata metadata = folder_metadata(probe.path, kSpeechBrainFormat);
  metadata.state = std::make_shared<const Json>(read_yaml_mapping(probe.path / kNotes));
  return metadata;
}

bool is_module(const Checkpoint& file) {
  return std::ranges::any_of(file.entries, looks_like_weight) &&
         std::ranges::all_of(file.entries, [](const Entry& entry) {
           return entry.role != Role::weight || entry.is_under("");
         });
}

CheckpointPtr open_speechbrain(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kSpeechBrainFormat, scope);
  folder->metadata = read_speechbrain_metadata(probe);
  // If the recipe has no object called "model", every module's file is part of the model, and the
  // file's name prefixes the names of its tensors.
  const bool has_model = probe.has("model.ckpt");
  for (const std::string& name : probe.names) {
    if (!name.ends_with(".ckpt")) continue;
    if (name != "model.ckpt" && !looks_like_checkpoint(probe.path / name)) {
      folder->keep_file(name);
      continue;
    }
    const SourcePtr file = open_input(probe.path / name);
    FolderPart part{.name = name,
                    .checkpoint = open_checkpoint_file(file),
                    .use = FolderPart::Use::further,
                    .file = file};
    const std::vector<Entry>& entries = part.checkpoint->entries;
    const bool is_model = has_model ? name == "model.ckpt" : is_module(*part.checkpoint);
    if (is_model) {
      part.use = FolderPart::Use::model;
      folder->take_model(folder->add_part(std::move(part)), {""},
                         has_model ? "" : name.substr(0, name.size() - 4));
    } else if (std::ranges::count(entries, Role::optimizer, &Entry::role) > 0) {
      part.use = FolderPart::Use::optimizer;
      folder->add_part(std::move(part));
    } else if (std::ranges::any_of(entries, looks_like_weight)) {
      folder->add_part(std::move(part));
    } else {
      folder->keep_file(name);
    }
  }
  if (folder->entries.empty()) {
    fail(ErrorKind::corrupt, "{} has no file with a module's weights. Did its save finish?",
         quote(probe.path.native()));
  }
  folder->finish();
  return folder;
}

}  // namespace

const Driver kSpeechBrain = {.recognises = [](const Probe& probe) { return probe.has(kNotes); },
                             .open = open_speechbrain,
                             .read_metadata = read_speechbrain_metadata};

}  // namespace ckavg::composite
