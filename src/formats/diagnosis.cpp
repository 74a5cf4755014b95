#include "formats/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg {
namespace {

struct UnreadLayout {
  std::string_view what;
  std::string_view advice;
  std::string_view magic;         // A file starts with this,
  std::optional<Pattern> name;    // or has this name,
  std::optional<Pattern> member;  // or a folder holds something of this name.
};

const std::vector<UnreadLayout>& unread_layouts() {
  constexpr std::string_view kExport = "Average the checkpoints that it was made from";
  constexpr std::string_view kConvert = "Save its weights with torch or safetensors";
  static const std::vector<UnreadLayout> table = {
      {.what = "a DeepSpeed checkpoint",
       .advice = "Convert each with zero_to_fp32.py, and average those",
       .member = Pattern(R"(.*mp_rank_\d+_model_states\.pt|zero_to_fp32\.py)")},
      {.what = "an FSDP checkpoint of accelerate or Trainer",
       .advice = "List each one's pytorch_model_fsdp folder or file",
       .member = Pattern(R"(pytorch_model_fsdp(_\d+|\.bin))")},
      {.what = "a Megatron checkpoint with a folder for each rank",
       .advice = "Average each rank's files apart",
       .member = Pattern(R"(mp_rank_\d+(_\d+)*)")},
      {.what = "a verl checkpoint",
       .advice = "Join each one's shards with verl's model merger, and average those",
       .member = Pattern(R"(model_world_size_\d+_rank_\d+\.pt)")},
      {.what = "a SpeechBrain checkpoint",
       .advice = "List each one's model.ckpt",
       .member = Pattern(R"(CKPT\.yaml)")},
      {.what = "an Orbax checkpoint",
       .advice = kConvert,
       .member = Pattern(R"(_CHECKPOINT_METADATA|manifest\.ocdbt)")},
      {.what = "a TensorFlow SavedModel",
       .advice = "List each one's variables folder",
       .member = Pattern(R"(saved_model\.pb)")},
      {.what = "a NeMo archive",
       .advice = "Unpack each with tar, and list their model_weights.ckpt",
       .name = Pattern(R"(.*\.nemo)")},
      {.what = "a Keras archive", .advice = kConvert, .name = Pattern(R"(.*\.keras)")},
      {.what = "an HDF5 file", .advice = kConvert, .magic = "\x89HDF"},
      {.what = "a NumPy archive", .advice = kConvert, .name = Pattern(R"(.*\.npz)")},
      {.what = "a Flax checkpoint", .advice = kConvert, .name = Pattern(R"(.*\.msgpack)")},
      {.what = "a Paddle checkpoint", .advice = kConvert, .name = Pattern(R"(.*\.pdparams)")},
      {.what = "an ONNX model", .advice = kExport, .name = Pattern(R"(.*\.onnx)")},
      {.what = "a GGUF file", .advice = kExport, .magic = "GGUF"},
  };
  return table;
}

}  // namespace

std::optional<Error> unsupported_layout(const Probe& probe) {
  if (!probe.is_folder && !probe.file) return std::nullopt;
  const std::string label = probe.is_folder ? probe.path.native() : probe.file->label();
  const std::vector<std::string> members =
      probe.is_folder ? list_folder(probe.path) : std::vector<std::string>();
  for (const UnreadLayout& layout : unread_layouts()) {
    const auto is_sign = [&](const std::string& name) {
      return layout.member && layout.member->match(name);
    };
    if ((!layout.magic.empty() && probe.head.starts_with(layout.magic)) ||
        (layout.name && probe.file && layout.name->match(lowercase(label))) ||
        std::ranges::any_of(members, is_sign)) {
      return Error(ErrorKind::unsupported, fmt::format("{} is {}, which ckavg does not read. {}",
                                                       quote(label), layout.what, layout.advice));
    }
  }
  return std::nullopt;
}

std::string_view diagnose(std::string_view head) {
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

}  // namespace ckavg
