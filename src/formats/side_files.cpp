#include "formats/side_files.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

void list_files(const fs::path& root, const std::string& folder, const std::set<std::string>& used,
                Names& files, int depth = 0) {
  if (depth > 16) {
    fail(ErrorKind::unsupported, "{} nests too deeply. Is a link a loop?", quote(folder));
  }
  for (const std::string& name : list_folder(root / folder)) {
    const std::string path = fs::path(folder) / name;
    if (used.contains(path)) continue;
    if (!is_folder(root / path)) {
      files.push_back(path);
    } else if (is_separate_checkpoint(root / path)) {
      files.push_back(path + '/');
    } else if (!is_one_of(name, {".git", ".cache", ".huggingface"})) {
      list_files(root, path, used, files, depth + 1);
    }
  }
}

// DeepSpeed and FSDP resume training from these paths. They are averaged only if a driver has
// opened them as parts of the checkpoint.
bool is_resume_state(const std::string& path) {
  static const Pattern names(R"(latest|global_step\d+/|pytorch_model_fsdp.*)");
  return names.match(path).has_value();
}

// Matches the trainer state that is saved beside the weights, and is not worth opening.
bool is_bookkeeping_file(std::string_view name) {
  static const Pattern names(
      R"((training_args|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict)(_\d+)?\.\w+|)"
      R"(extra_state_world_size_.*)");
  return names.match(name).has_value();
}

}  // namespace

Diagnostics SideFiles::diagnostics() const {
  Diagnostics found;
  if (!stale.empty()) {
    found.add(Code::weights_left_out,
              "left out of the output, as they hold weights that were not averaged: {}",
              quote_some(stale, 5));
  }
  if (!checkpoints.empty()) {
    found.add(Code::passed_over, "the checkpoints within the donor's folder are left out: {}",
              quote_some(checkpoints, 5));
  }
  if (!dangling.empty()) {
    found.add(Code::dangling_link, "links that lead nowhere are left out: {}",
              quote_some(dangling, 5));
  }
  return found;
}

SideFiles find_side_files(const fs::path& folder, const Names& used) {
  Names files;
  list_files(folder, "", {used.begin(), used.end()}, files);
  SideFiles side;
  for (const std::string& path : files) {
    if (path == kProvenanceFile) continue;
    if (is_resume_state(path)) {
      side.stale.push_back(path);
    } else if (path.ends_with('/')) {
      side.checkpoints.push_back(path);
    } else if (const Status status = status_of(folder / path);
               status.is_link && status.kind != Status::Kind::file) {
      side.dangling.push_back(path);
    } else {
      const bool is_stale =
          is_weight_file(fs::path(path).filename().native()) && !is_optimizer_file(path);
      (is_stale ? side.stale : side.copied).push_back(path);
    }
  }
  return side;
}

CheckpointPtr open_side_weights(const fs::path& folder, const std::string& name,
                                Diagnostics& diagnostics) {
  const fs::path file = folder / name;
  const std::string suffix = lowercase(file.extension().native());
  if (!is_one_of(suffix, {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".safetensors"}) ||
      is_optimizer_file(name) || is_bookkeeping_file(file.filename().native()) ||
      is_resume_state(name) || !looks_like_checkpoint(file)) {
    return nullptr;
  }
  try {
    const CheckpointPtr opened = open_checkpoint_file(open_input(file));
    return std::ranges::any_of(opened->entries, looks_like_weight) ? opened : nullptr;
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    diagnostics.add(Code::weights_not_averaged,
                    "a side file may hold weights, and cannot be averaged: {}", error.what());
    return nullptr;
  }
}

OutputFile copy_side_file(const fs::path& folder, const std::string& name) {
  const SourcePtr file = open_input(folder / name);
  if (!lowercase(name).ends_with(".json") ||
      !has_byte_order_mark(file->read(0, std::min<uint64_t>(file->size(), 3)))) {
    return OutputFile::copy_of(name, file);
  }
  return OutputFile::of_bytes(name, without_byte_order_mark(whole_record(file)->read()));
}

bool is_weight_file(std::string_view name) {
  // Trainer state also uses .bin, .pt, .pth and .npz, so with those suffixes the rest of the name
  // must suggest weights.
  static const Pattern weights(
      R"(.*\.(safetensors|ckpt|h5|keras|msgpack|onnx|onnx_data|ot|gguf|tflite|mlmodel|distcp|pb))"
      R"((\.index.*\.json)?|.*\.(index|data-\d+-of-\d+)|)"
      R"((.*(model|weight|consolidated|ckpt)|ema|checkpoint).*\.(bin|pt|pth|npz)(\.index.*\.json)?)");
  return weights.match(name) && !is_optimizer_file(name);
}

int publishing_turn(const std::string& path) {
  const std::string name = fs::path(path).filename();
  if (path == kProvenanceFile) return 0;
  // These files refer to indexes, or to subfolders that have their own indexes.
  if (is_one_of(path, {"checkpoint", "model_index.json", "modules.json", "latest", "CKPT.yaml",
                       "saved_model.pb", "commit_success.txt"}))
    return 4;
  const bool is_index = name.ends_with(".index") || name.ends_with(".json");
  if (is_one_of(name, {".metadata", "manifest.ocdbt"}) || (is_index && is_weight_file(name)))
    return 3;
  return is_weight_file(name) ? 2 : 1;
}

bool is_optimizer_file(std::string_view name) {
  static const Pattern optimizer(
      R"((.*[-_/])?optimizer([-_.][^/]*)?\.(pt|pth|bin|safetensors)(_\d+)?|)"
      R"(optimizer_\d+/(\.metadata|.*\.distcp)|optim_world_size_.*|(.*/)?distrib_optim\.pt)");
  return optimizer.match(name).has_value();
}

bool is_separate_checkpoint(const fs::path& folder) {
  static const Pattern numbered(
      R"((checkpoint|ckpt|step|global_step|epoch|iter|version)[-_=]?\d+.*)");
  return numbered.match(folder.filename().native()) || is_file(folder / "trainer_state.json") ||
         is_file(folder / kProvenanceFile);
}

}  // namespace ckavg
