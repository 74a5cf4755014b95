#include "formats/open.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/dcp/distributed_folder.h"
#include "formats/huggingface/model_folder.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/tensorflow/bundle.h"
#include "formats/tensorflow/bundle_files.h"
#include "formats/torch/torch_file.h"
#include "io/input_file.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

std::string head_of(const Source& file) {
  return file.read(0, std::min<uint64_t>(file.size(), 512));
}

// What a file that is no checkpoint looks like, and what to do about it.
std::string_view diagnosis(std::string_view head) {
  const std::string text = lowercase(head);
  if (head.empty()) return "it is empty. Was its save or download cut short?";
  if (head.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer. Fetch the real file with 'git lfs pull'";
  }
  if (contains(text, "<html") || contains(text, "<!doctype") || text.starts_with("<?xml")) {
    return "it is an HTML or XML page, probably the error of a failed download";
  }
  if (head.size() > 262 && head.substr(257).starts_with("ustar")) {
    return "it is a tar archive. Unpack it or, if PyTorch 0.1 wrote it, load it and save it again";
  }
  if (head.starts_with("\x1f\x8b") || head.starts_with("\x28\xb5\x2f\xfd") ||
      head.starts_with("BZh") ||
      head.starts_with("\xfd"
                       "7zXZ")) {
    return "it is a compressed file. Unpack it first";
  }
  if (head.starts_with("\x89HDF")) return "it is an HDF5 file, which ckavg does not read";
  if (head.starts_with("GGUF")) {
    return "it is a GGUF file. Average the checkpoints that it came from";
  }
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    return "it starts with zeros. Was its save or download cut short?";
  }
  if (head.size() < 24) return "it has only a few bytes. Was its save or download cut short?";
  if (head.starts_with('\x80')) return "it is a plain pickle, not a file that torch.save wrote";
  if (head.starts_with('{')) {
    return "it is JSON. If it is a model's index or config, give the folder";
  }
  return "it starts as no format that ckavg reads";
}

}  // namespace

CheckpointPtr open_checkpoint_file(const SourcePtr& file, Scope scope) {
  const std::string head = head_of(*file);
  if (pytorch::recognises(head)) return pytorch::open(file, scope);
  if (safetensors::recognises(head)) return safetensors::open(file);
  fail(ErrorKind::corrupt, "{} is not a checkpoint: {}", quote(file->label()), diagnosis(head));
}

CheckpointPtr open_checkpoint(const fs::path& path, Scope scope) {
  if (is_folder(path) && dcp::recognises(path)) return dcp::open(path, scope);
  if (is_folder(path) && huggingface::recognises(path)) {
    return huggingface::open(path, open_checkpoint_file);
  }
  if (const std::optional<fs::path> prefix = tensorflow::find_prefix(path)) {
    return tensorflow::open(path, *prefix);
  }
  if (!is_folder(path)) return open_checkpoint_file(open_input(path), scope);
  fail(ErrorKind::selection,
       "{} is a folder, but not a checkpoint. If it is a run, choose from it with --last N or "
       "--best N",
       quote(path.native()));
}

bool looks_like_checkpoint(const fs::path& path) {
  try {
    if (tensorflow::find_prefix(path)) return true;
    if (is_folder(path)) return dcp::recognises(path) || huggingface::recognises(path);
    const std::string head = head_of(*open_input(path));
    return pytorch::recognises(head) || safetensors::recognises(head);
  } catch (const Error&) {
    // One that cannot be read may well be one. Passing it over could pick the wrong checkpoints.
    return is_file(path) || is_folder(path);
  }
}

std::vector<fs::path> paths_of_checkpoint(const fs::path& path) {
  if (is_folder(path)) return {path};
  if (const std::optional<fs::path> prefix = tensorflow::find_prefix(path)) {
    return tensorflow::files_of(*prefix);
  }
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(path, ignored))) return {path};
  return is_remnant(path) ? tensorflow::files_of(path) : std::vector<fs::path>();
}

bool is_remnant(const fs::path& path) {
  const std::vector<fs::path> files = tensorflow::files_of(path);
  return !is_file(path) && !is_folder(path) && !files.empty() &&
         files.front().extension() != ".index" &&
         files.back().extension().native().starts_with(".data");
}

Metadata read_metadata(const fs::path& path) {
  if (is_folder(path) && dcp::recognises(path)) return dcp::read_metadata(path);
  if (is_folder(path) && huggingface::recognises(path)) return huggingface::read_metadata(path);
  return open_checkpoint(path, Scope::metadata)->metadata;
}

}  // namespace ckavg
