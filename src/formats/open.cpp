#include "formats/open.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/layouts.h"
#include "formats/dcp/distributed_folder.h"
#include "formats/diagnosis.h"
#include "formats/filetree/tree.h"
#include "formats/huggingface/model_folder.h"
#include "formats/jax/drivers.h"
#include "formats/keras/keras_file.h"
#include "formats/nemo/nemo_archive.h"
#include "formats/numpy/npz_file.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/tensorflow/bundle.h"
#include "formats/torch/torch_file.h"
#include "model/provenance.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// Order matters: the first driver that recognises a path opens that path.
constexpr std::array kDrivers = {&jax::kOrbax,
                                 &dcp::kDriver,
                                 &composite::kDeepSpeed,
                                 &composite::kTrainerFolder,
                                 &composite::kMegatronRanks,
                                 &composite::kVerlRanks,
                                 &composite::kVerlStep,
                                 &composite::kSpeechBrain,
                                 &composite::kSafetensorsRanks,
                                 &huggingface::kDriver,
                                 &composite::kNemoFolder,
                                 &composite::kSavedModel,
                                 &tensorflow::kDriver,
                                 &numpy::kDriver,
                                 &keras::kDriver,
                                 &nemo::kDriver,
                                 &tree::kZipDriver,
                                 &pytorch::kDriver,
                                 &safetensors::kDriver,
                                 &jax::kFlax};

Probe probe_file(const SourcePtr& file) {
  return {.file = file, .head = file->read(0, std::min<uint64_t>(file->size(), 512))};
}

const Driver* find_driver(const Probe& probe) {
  const auto found = std::ranges::find_if(
      kDrivers, [&](const Driver* driver) { return driver->recognises(probe); });
  return found == kDrivers.end() ? nullptr : *found;
}

CheckpointPtr open_tree(const Probe& probe, Scope scope) {
  if (CheckpointPtr folder = tree::open_folder(probe, scope)) return folder;
  fail(ErrorKind::selection,
       "{} is a folder, but not a checkpoint. If it is a run, choose from it with --last N or "
       "--best N",
       quote(probe.path.native()));
}

// Any folder that no other driver recognises may still be one save of a training.
constexpr Driver kAnyFolder = {.recognises = nullptr, .open = open_tree};

const Driver& driver_of(const Probe& probe) {
  if (const Driver* driver = find_driver(probe)) return *driver;
  if (const std::optional<Error> refusal = unsupported_layout(probe)) throw Error(*refusal);
  if (probe.is_folder) return kAnyFolder;
  // If the path is not a file, `open_input` throws with the system's reason.
  const Probe opened = probe.file ? probe : probe_file(open_input(probe.path));
  fail(ErrorKind::corrupt, "{} is not a checkpoint: {}", quote(opened.file->label()),
       diagnose(opened.head));
}

CheckpointPtr open_with(const Driver& driver, const Probe& probe, Scope scope) {
  try {
    return driver.open(probe, scope);
  } catch (const Error& error) {
    // Other frameworks write zip archives and pickles too. Report such a file as unsupported, not
    // as damaged.
    const bool may_be_other = error.kind() == ErrorKind::corrupt && !probe.is_folder;
    throw Error(may_be_other ? unsupported_layout(probe).value_or(error) : error);
  }
}

}  // namespace

Probe probe_path(const fs::path& path) {
  Probe probe = is_file(path) ? probe_file(open_input(path)) : Probe{.is_folder = is_folder(path)};
  probe.path = path;
  if (probe.is_folder) probe.names = list_folder(path);
  return probe;
}

CheckpointPtr open_checkpoint_file(const SourcePtr& file, Scope scope) {
  const Probe probe = probe_file(file);
  return open_with(driver_of(probe), probe, scope);
}

CheckpointPtr open_checkpoint(const fs::path& path, Scope scope, Opening opening) {
  Probe probe = probe_path(path);
  probe.opening = opening;
  return open_with(driver_of(probe), probe, scope);
}

Metadata read_metadata(const fs::path& path) {
  const Probe probe = probe_path(path);
  const Driver& driver = driver_of(probe);
  return driver.read_metadata != nullptr ? driver.read_metadata(probe)
                                         : open_with(driver, probe, Scope::metadata)->metadata;
}

bool is_own_output(const fs::path& path) {
  try {
    // For a folder that no driver recognises, read only the provenance record.
    if (is_folder(path) && !looks_like_checkpoint(path))
      return !read_folder_provenance(path).empty();
    return !read_metadata(path).provenance.empty();
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return false;
  }
}

bool looks_like_checkpoint(const fs::path& path) {
  try {
    return find_driver(probe_path(path)) != nullptr;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    // An unreadable path may well be a checkpoint. Skipping it could select the wrong checkpoints.
    return is_file(path) || is_folder(path);
  }
}

bool is_checkpoint_tree(const fs::path& path) {
  try {
    return is_folder(path) && tree::open_folder(probe_path(path), Scope::weights) != nullptr;
  } catch (const Error& error) {
    if (is_no_fault_of_the_file(error)) throw;
    return false;
  }
}

std::optional<Error> unsupported_layout(const fs::path& path) {
  return unsupported_layout(probe_path(path));
}

std::vector<std::string> list_checkpoint_names(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  for (const Driver* driver : kDrivers) {
    if (driver->group_names != nullptr) driver->group_names(names);
  }
  return names;
}

std::string checkpoint_name(const fs::path& path) {
  const std::vector<fs::path> files = paths_of_checkpoint(path);
  return files.size() > 1 ? files.front().stem().string() : base_name(path);
}

std::vector<fs::path> paths_of_checkpoint(const fs::path& path) {
  if (is_folder(path)) return {path};
  for (const Driver* driver : kDrivers) {
    if (driver->files == nullptr) continue;
    if (std::vector<fs::path> files = driver->files(path); !files.empty()) return files;
  }
  if (is_taken(path)) return {path};
  return {};
}

bool is_remnant(const fs::path& path) {
  const std::vector<fs::path> left = paths_of_checkpoint(path);
  return !left.empty() && left.front() != path && !looks_like_checkpoint(path);
}

}  // namespace ckavg
