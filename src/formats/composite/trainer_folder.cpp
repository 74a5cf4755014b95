// The folder that accelerate, Trainer or Lightning saves when DeepSpeed or FSDP holds the model:
//
//   global_step500/, checkpoint/ or pytorch_model/   a tag of DeepSpeed's, which "latest" names
//   pytorch_model_fsdp_0/ and optimizer_0/           distributed checkpoints, with sharded FSDP
//   pytorch_model_fsdp.bin and optimizer.bin         state dicts, with full FSDP
//
// If the folder also has weights as save_pretrained writes them, those weights are the model. The
// parts above then only repeat the model, for training to resume from.

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/huggingface/folder_survey.h"
#include "formats/huggingface/model_folder.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

using Names = std::vector<std::string>;

constexpr Format kTrainerFolderFormat = {
    .name = "trainer-folder", .loads_only_whole = true, .is_sharded = true};

bool is_fsdp(const std::string& name) { return name.starts_with("pytorch_model_fsdp"); }

// Returns the names of the DeepSpeed or FSDP parts, in the order of their numbers. Returns nothing
// for a folder with several global_step tags, which is a DeepSpeed run and not one checkpoint.
Names find_parts(const Probe& probe) {
  static const Pattern fsdp(R"(pytorch_model_fsdp(_\d+)?(\.bin)?)");
  static const Pattern tag(R"(global_step\d+|checkpoint|pytorch_model(_\d+)?)");
  const auto is_step = [](const std::string& name) { return name.starts_with("global_step"); };
  if (std::ranges::count_if(probe.names, is_step) > 1) return {};
  Names found;
  std::ranges::copy_if(probe.names, std::back_inserter(found), [&](const std::string& name) {
    if (is_fsdp(name)) return fsdp.match(name).has_value();
    return !contains(name, ".") && !contains(name, "-") && tag.match(name) &&
           kDeepSpeed.recognises(probe_path(probe.path / name));
  });
  return found;
}

FolderPart open_part(const Probe& probe, const std::string& name, Scope scope,
                     FolderPart::Use use) {
  FolderPart part{.name = name, .use = use};
  if (is_fsdp(name)) {
    part.checkpoint = open_checkpoint(probe.path / name, scope, probe.opening);
    return part;
  }
  part.checkpoint = open_deepspeed_tag(probe_path(probe.path / name), scope);
  if (name.starts_with("global_step")) part.key = "global_step";
  return part;
}

Names companion_files_in(const Probe& probe) {
  Names found;
  std::ranges::copy_if(probe.names, std::back_inserter(found), [](const std::string& name) {
    return is_one_of(name, {"latest", "zero_to_fp32.py", "zero_to_torch.py"});
  });
  return found;
}

// Adds the save_pretrained weights as the model, and `names` as parts to resume from. The model is
// complete without those parts, so a part that fails to open is only left out, with a warning.
void add_beside_model(PartedFolder& folder, const Probe& probe, const Names& names) {
  std::vector<FolderPart> parts;
  Names claimed;
  for (const std::string& name : names) {
    try {
      parts.push_back(open_part(probe, name, folder.scope(), FolderPart::Use::resuming));
      claimed.push_back(name);
    } catch (const Error& error) {
      if (is_failure_to_read(error)) throw;
    }
  }
  if (!parts.empty() && !is_fsdp(parts.front().name)) {
    parts.front().companion_files = companion_files_in(probe);
    std::ranges::copy(parts.front().companion_files, std::back_inserter(claimed));
  }
  folder.add_part({.checkpoint = huggingface::open_without(probe.path, claimed)});
  for (FolderPart& part : parts) folder.add_part(std::move(part));
}

void add_as_model(PartedFolder& folder, const Probe& probe, const Names& names) {
  for (const std::string& name : names) {
    const bool is_first = name == names.front();
    FolderPart part = open_part(probe, name, folder.scope(),
                                is_first ? FolderPart::Use::model : FolderPart::Use::further);
    if (is_first) part.companion_files = companion_files_in(probe);
    folder.add_part(std::move(part));
  }
  const bool is_distributed = is_fsdp(names.front()) && !names.front().ends_with(".bin");
  folder.take_model(0, is_distributed ? Names{"model"} : Names{});
  folder.metadata.state = folder.part(0).metadata.state;
}

bool has_own_weights(const Probe& probe) { return !huggingface::find_weights(probe.path).empty(); }

// A folder that has save_pretrained weights reports the format of an ordinary model folder.
const Format& format_of(const Probe& probe) {
  return has_own_weights(probe) ? huggingface::kFormat : kTrainerFolderFormat;
}

CheckpointPtr open_trainer_folder(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, format_of(probe), scope);
  const Names names = find_parts(probe);
  if (names.empty())
    fail(ErrorKind::io, "{} changed while it was being opened", quote(probe.path.native()));
  const auto add = &folder->format == &kTrainerFolderFormat ? add_as_model : add_beside_model;
  add(*folder, probe, names);
  folder->config_folder = probe.path;
  folder->finish();
  return folder;
}

// Lightning keeps its own state in DeepSpeed's model file.
Metadata read_trainer_folder_metadata(const Probe& probe) {
  const Format& format = format_of(probe);
  Metadata metadata = folder_metadata(probe.path, format);
  const Names names = find_parts(probe);
  if (&format == &kTrainerFolderFormat && !names.empty() && !is_fsdp(names.front())) {
    metadata.state = ckavg::read_metadata(probe.path / names.front()).state;
  }
  return metadata;
}

}  // namespace

const Driver kTrainerFolder = {
    .recognises = [](const Probe& probe) { return !find_parts(probe).empty(); },
    .open = open_trainer_folder,
    .read_metadata = read_trainer_folder_metadata};

}  // namespace ckavg::composite
