#include "formats/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"

namespace ckavg {
namespace {

// A layout that ckavg recognises but cannot read, with the ways to recognise it.
struct UnreadLayout {
  std::string_view what;
  std::string_view advice;
  std::string_view magic;       // A file starts with this, and also matches `name` if that is set,
  std::optional<Pattern> name;  // or, with no `magic`, a file's name matches this,
  std::optional<Pattern> member;  // or a name in a folder matches this.
};

const std::vector<UnreadLayout>& unread_layouts() {
  constexpr std::string_view kExport = "Average the checkpoints that it was made from";
  constexpr std::string_view kConvert = "Save its weights with torch or safetensors";
  static const std::vector<UnreadLayout> table = {
      {.what = "an FSDP checkpoint with a local state dict for each rank",
       .advice = "Save it with SHARDED_STATE_DICT or FULL_STATE_DICT",
       .member = Pattern(R"(pytorch_model_fsdp.*_rank\d+\.bin)")},
      {.what = "a DeepSpeed checkpoint with the files of a pipeline or of experts",
       .advice = "Convert each to one state dict, and average those",
       .member = Pattern(R"((layer|expert)_\d+.*model_states\.pt)")},
      {.what = "a NeMo archive that is compressed",
       .advice = "Unpack each with gunzip, and keep the suffix .nemo",
       .magic = "\x1f\x8b",
       .name = Pattern(R"(.*\.nemo)")},
      {.what = "the index of sharded Keras weights",
       .advice = "Save them with no max_shard_size",
       .name = Pattern(R"(.*\.weights\.json)")},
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
  for (const UnreadLayout& layout : unread_layouts()) {
    const auto is_sign = [&](const std::string& name) {
      return layout.member && layout.member->match(name);
    };
    const bool has_name = layout.name && probe.file && layout.name->match(lowercase(label));
    const bool is_such_a_file =
        layout.magic.empty() ? has_name
                             : probe.head.starts_with(layout.magic) && (has_name || !layout.name);
    if (is_such_a_file || std::ranges::any_of(probe.names, is_sign)) {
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
  return "its first bytes match no format that ckavg reads";
}

}  // namespace ckavg
