// NeMo 2 saves NAME/weights, which is a distributed checkpoint of Megatron's, and NAME/context,
// which has the model's config and its tokenizer.

#include "formats/composite/layouts.h"
#include "formats/composite/parted_folder.h"
#include "formats/dcp/distributed_folder.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

constexpr Format kNemoFolderFormat = {.name = "nemo-folder"};

// Lightning's own state, with the step and the scores, is in common.pt, which holds whatever
// Megatron does not shard.
Metadata read_nemo_folder_metadata(const Probe& probe) {
  Metadata metadata = folder_metadata(probe.path, kNemoFolderFormat);
  const std::filesystem::path common = probe.path / "weights" / "common.pt";
  if (is_file(common)) metadata.state = ckavg::read_metadata(common).state;
  return metadata;
}

CheckpointPtr open_nemo_folder(const Probe& probe, Scope scope) {
  const auto folder = std::make_shared<PartedFolder>(probe, kNemoFolderFormat, scope);
  folder->metadata = read_nemo_folder_metadata(probe);
  folder->take_model(folder->open_part("weights", FolderPart::Use::model), {""});
  folder->finish();
  return folder;
}

bool is_nemo_folder(const Probe& probe) {
  return probe.has("weights") && dcp::kDriver.recognises(probe_path(probe.path / "weights"));
}

}  // namespace

const Driver kNemoFolder = {.recognises = is_nemo_folder,
                            .open = open_nemo_folder,
                            .read_metadata = read_nemo_folder_metadata};

}  // namespace ckavg::composite
