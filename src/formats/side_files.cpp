#include "formats/side_files.h"

#include <set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "io/input_file.h"
#include "io/staging.h"
#include "model/provenance.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

void list_files(const fs::path& root, const std::string& folder, Names& files, int depth = 0) {
  if (depth > 16) {
    fail(ErrorKind::unsupported, "{} nests too deeply. Is a link a loop?", quote(folder));
  }
  for (const std::string& name : list_folder(root / folder)) {
    const std::string path = fs::path(folder) / name;
    if (!is_folder(root / path)) {
      files.push_back(path);
    } else if (is_separate_checkpoint(root / path)) {
      files.push_back(path + '/');
    } else if (!is_one_of(name, {".git", ".cache", ".huggingface"}) && !is_staging_name(name)) {
      list_files(root, path, files, depth + 1);
    }
  }
}

}  // namespace

Diagnostics SideFiles::diagnostics() const {
  Diagnostics found;
  if (!stale.empty()) {
    found.add(Code::weights_left_out,
              "left out of the output, as they hold weights that were not averaged: {}",
              quote_some(stale, 5));
  }
  return found;
}

SideFiles find_side_files(const fs::path& folder, const Names& used) {
  Names files;
  list_files(folder, "", files);
  const std::set<std::string> is_used(used.begin(), used.end());
  SideFiles side;
  for (const std::string& path : files) {
    if (is_used.contains(path) || path == kProvenanceFile) continue;
    // DeepSpeed's "latest" points to a folder of weights, which a resumed run would load instead.
    const bool stale = path.ends_with('/') || path == "latest" || contains(path, "_fsdp") ||
                       is_weight_file(fs::path(path).filename().native());
    (stale ? side.stale : side.copied).push_back(path);
  }
  return side;
}

bool is_weight_file(std::string_view name) {
  // A trainer's state has the suffixes of the second line too, so there the name must say so.
  static const Pattern weights(
      R"(.*\.(safetensors|ckpt|h5|keras|msgpack|onnx|onnx_data|ot|gguf|tflite|mlmodel|distcp|pb))"
      R"((\.index.*\.json)?|.*\.(index|data-\d+-of-\d+)|)"
      R"((.*(model|weight|consolidated|ckpt)|ema|checkpoint).*\.(bin|pt|pth|npz)(\.index.*\.json)?)");
  return weights.match(name) && !is_optimizer_file(name);
}

bool is_optimizer_file(std::string_view name) {
  static const Pattern optimizer(R"((.*[-_])?optimizer([-_.].*)?\.(pt|bin)(_\d+)?)");
  return optimizer.match(name).has_value();
}

bool is_separate_checkpoint(const fs::path& folder) {
  static const Pattern numbered(
      R"((checkpoint|ckpt|step|global_step|epoch|iter|version)[-_=]?\d+.*)");
  return numbered.match(folder.filename().native()) || is_file(folder / "trainer_state.json") ||
         is_file(folder / kProvenanceFile);
}

}  // namespace ckavg
