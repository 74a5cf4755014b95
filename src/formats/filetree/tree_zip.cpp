// A plain zip archive, some of whose members are files that torch.save wrote:
//
//   data                    JSON, with the number of steps
//   policy.pth              a state dict
//   policy.optimizer.pth
//
// The output has the same members in the same order, and ckavg's provenance record as the archive's
// comment.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "codec/zip.h"
#include "formats/filetree/tree.h"
#include "formats/torch/torch_file.h"
#include "formats/zip_output.h"

namespace ckavg::tree {
namespace {

// Such an archive's loader expects a member for each object that it saved.
constexpr Format kZipFormat = {.name = "zip", .suffix = ".zip", .loads_only_whole = true};

std::string head_of(const Record& member) {
  return member.source->read(member.offset, std::min<uint64_t>(member.size, 512));
}

bool is_named_as_checkpoint(const std::filesystem::path& name) {
  return is_one_of(name.extension().native(), {".pt", ".pth", ".ckpt", ".safetensors"});
}

class TreeZip final : public Tree {
 public:
  TreeZip(const Source& file, std::vector<Part> found, std::vector<RecordPtr> members,
          const std::string& comment)
      : Tree(file.label(), kZipFormat, std::move(found)), members_(std::move(members)) {
    files = {path};
    metadata.provenance = provenance_in_comment(comment);
    Json state = metadata.state && metadata.state->is_object() ? *metadata.state : Json::object();
    for (const RecordPtr& member : members_) {
      constexpr uint64_t kLargestNote = 4 * limits::kMiB;
      if (member->size > kLargestNote || !head_of(*member).starts_with('{')) continue;
      const Json note = parse_json_if_sound(member->read());
      for (const auto& [key, value] : note.items()) state.emplace(key, value);
    }
    metadata.state = std::make_shared<const Json>(std::move(state));
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Changes inner = changes;
    inner.provenance.clear();
    Layout written = lay_out_parts(inner);
    std::vector<OutputFile> members;
    for (const RecordPtr& member : members_) {
      const auto part = std::ranges::find(written.files, member->name, &OutputFile::name);
      if (part != written.files.end()) {
        members.push_back(*part);
      } else if (std::ranges::count(parts(), member->name, &Part::name) == 0) {
        members.push_back({.name = member->name, .size = member->size, .ranges = {{0, member}}});
      }
    }
    Layout layout = Layout::single(lay_out_zip_of_files(std::move(members), changes.provenance));
    layout.diagnostics = written.diagnostics;
    return layout;
  }

 private:
  std::vector<RecordPtr> members_;
};

// Tells a plain zip from torch.save's, whose members are all in one folder and never have a
// checkpoint's suffix.
bool recognises_zip(const Probe& probe) {
  const std::string_view first = zip::first_name(probe.head);
  return !first.empty() && (!contains(first, "/") || is_named_as_checkpoint(first));
}

CheckpointPtr open_zip(const Probe& probe, Scope scope) {
  const SourcePtr& file = probe.file;
  return in_file(file->label(), [&]() -> CheckpointPtr {
    zip::Reader archive(file, 0, file->size());
    std::vector<RecordPtr> members;
    std::vector<Part> parts;
    for (const std::string_view name : archive.names()) {
      const Record& member = *members.emplace_back(archive.find(name));
      const std::string head = head_of(member);
      if (zip::first_name(head).ends_with("data.pkl")) {
        parts.push_back(
            {member.name, pytorch::open_zip_within(member.source, member.offset, member.size,
                                                   std::max(scope, Scope::weights))});
      } else if (is_named_as_checkpoint(name)) {
        fail(ErrorKind::unsupported,
             "its member {} is not in torch.save's zip format. Unpack each archive into a folder, "
             "and average the folders",
             quote(name));
      }
    }
    if (std::ranges::none_of(parts, &Part::has_weights)) {
      fail(ErrorKind::corrupt,
           "it is a zip archive, but not a PyTorch checkpoint: it holds {} and no data.pkl",
           quote(zip::first_name(probe.head)));
    }
    return std::make_shared<TreeZip>(*file, std::move(parts), std::move(members),
                                     archive.comment());
  });
}

}  // namespace

const Driver kZipDriver = {.recognises = recognises_zip, .open = open_zip};

}  // namespace ckavg::tree
