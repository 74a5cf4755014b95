#include "formats/nemo/nemo_archive.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "codec/tar.h"
#include "formats/open.h"
#include "formats/torch/torch_file.h"
#include "store/files.h"

namespace ckavg::nemo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightsMember = "model_weights.ckpt";

tar::Member find_weights_member(const Source& archive) {
  std::optional<tar::Member> found;
  Allowance members(limits::kTensors);
  // Scan to the end, so that a truncated archive is noticed.
  for (auto member = tar::read_member(archive, 0); member;
       member = tar::read_member(archive, member->end())) {
    members.spend(1);
    if (member->name.ends_with("/model_weights.ckpt") ||
        member->name.starts_with("model_weights/")) {
      fail(ErrorKind::unsupported,
           "it is a NeMo archive of a model that is split over ranks. Unpack each with tar, and "
           "list the folders of weights");
    }
    if (member->name == kWeightsMember) found = member;
  }
  if (!found) fail(ErrorKind::corrupt, "it is a tar archive with no {}", kWeightsMember);
  if (archive.size() % tar::kBlock != 0) throw EndOfBytes("the tar archive");
  return *found;
}

// Returns a file that consists of the byte ranges `before`, then `inner`, then the ranges `after`.
OutputFile enclose(const std::vector<RecordPtr>& before, OutputFile inner,
                   const std::vector<RecordPtr>& after) {
  OutputFile file;
  const auto add = [&](const std::vector<RecordPtr>& records) {
    for (const RecordPtr& record : records) {
      file.ranges.push_back({file.size, record});
      file.size += record->size;
    }
  };
  add(before);
  const uint64_t shift = file.size;
  const size_t first = file.ranges.size();
  const size_t count = inner.ranges.size();
  for (Range& range : inner.ranges) {
    range.offset += shift;
    file.ranges.push_back(std::move(range));
  }
  file.size += inner.size;
  add(after);

  const auto shifted = [shift](std::vector<Patch> patches) {
    for (Patch& patch : patches) patch.offset += shift;
    return patches;
  };
  file.frame_range = [=, own = std::move(inner.frame_range)](size_t number, const Range& range) {
    const bool is_inner = number >= first && number < first + count;
    return is_inner ? shifted(own(number - first, range)) : std::vector<Patch>();
  };
  file.frame = [=, own = std::move(inner.frame)](const OutputFile& self, const Layout& all) {
    const auto ranges = std::span(self.ranges).subspan(first, count);
    return shifted(own({.ranges = {ranges.begin(), ranges.end()}}, all));
  };
  return file;
}

class Archive final : public Checkpoint {
 public:
  Archive(const SourcePtr& file, Scope scope)
      : Checkpoint(file->label(), kFormat),
        file_(file),
        member_(in_file(file->label(), [&] { return find_weights_member(*file); })),
        weights_(pytorch::open_zip_within(file, member_.offset, member_.size, scope)) {
    entries = weights_->entries;
    diagnostics = weights_->diagnostics;
    metadata = weights_->metadata;
    metadata.format = format.name;
    files = {path};
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout = weights_->lay_out(changes);
    OutputFile& file = layout.files.front();
    const auto copy = [&](uint64_t start, uint64_t end) {
      return std::make_shared<Record>(
          Record{.source = file_, .offset = start, .size = end - start});
    };
    const auto text = [](std::string bytes) {
      return whole_record(source_from_bytes("the output", std::move(bytes)));
    };
    const RecordPtr header = text(tar::header_for(*file_, member_, file.size));
    const RecordPtr padding =
        text(std::string((tar::kBlock - (file.size % tar::kBlock)) % tar::kBlock, '\0'));
    file = enclose({copy(0, member_.start), header}, std::move(file),
                   {padding, copy(member_.end(), file_->size())});
    return layout;
  }

 private:
  SourcePtr file_;
  tar::Member member_;
  CheckpointPtr weights_;
};

// Datasets are kept in tar archives too. So a tar counts only if it has the suffix .nemo, or one of
// NeMo's file names among its first members.
bool recognises(const Probe& probe) {
  if (!tar::is_tar(probe.head)) return false;
  if (lowercase(probe.file->label()).ends_with(kFormat.suffix)) return true;
  try {
    uint64_t start = 0;
    for (int tried = 0; tried < 8; ++tried) {
      const std::optional<tar::Member> member = tar::read_member(*probe.file, start);
      if (!member) break;
      if (is_one_of(member->name, {"model_config.yaml", kWeightsMember})) return true;
      start = member->end();
    }
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
  }
  return false;
}

CheckpointPtr open(const Probe& probe, Scope scope) {
  return std::make_shared<Archive>(probe.file, scope);
}

fs::path find_sibling_archive(const Checkpoint& donor, const fs::path& output) {
  const fs::path folder = absolute_normal(donor.path).parent_path();
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !name.ends_with(kFormat.suffix) || is_own_output(folder / name);
  });
  if (names.size() != 1) {
    fail(ErrorKind::selection,
         "{} needs a NeMo archive to take its config from, and there are {} beside {}\n  List that "
         "archive first among the inputs, and give it a weight of 0 with --weights",
         quote(output.native()), names.size(), quote(donor.path.native()));
  }
  if (same_file(folder / names.front(), output)) {
    fail(ErrorKind::usage, "the output {} would replace the archive that it is made from",
         quote(output.native()));
  }
  return folder / names.front();
}

// Returns the new value for each of the archive's entries, matched by name. Throws if the weights'
// names or shapes differ.
std::vector<ValuePtr> match(const Checkpoint& archive, const std::vector<NamedValue>& weights) {
  std::map<std::string, ValuePtr> unused;
  for (const auto& [name, value] : weights) unused[name] = value;
  const auto refuse = [&](const std::string& name) {
    fail(ErrorKind::mismatch, "{} holds a different model from the inputs: they differ in {}",
         quote(archive.path.native()), quote(name));
  };
  std::vector<ValuePtr> values;
  for (const Entry& entry : archive.entries) {
    if (entry.role != Role::weight) {
      values.emplace_back();
      continue;
    }
    const auto found = unused.extract(entry.name);
    if (!found || entry.tensor() == nullptr || found.mapped()->shape != entry.tensor()->shape()) {
      refuse(entry.name);
    }
    values.push_back(found.mapped());
  }
  if (!unused.empty()) refuse(unused.begin()->first);
  return values;
}

}  // namespace

const Driver kDriver = {.recognises = recognises, .open = open};

Writer writer_from_sibling_archive(const Checkpoint& donor, const fs::path& output) {
  const CheckpointPtr archive = open_checkpoint(find_sibling_archive(donor, output));
  return {.suffix = kFormat.suffix,
          .lay_out = [&donor, archive](const Weights& weights, const Changes& changes) {
            const std::vector<ValuePtr> values =
                match(*archive, named_values(donor, weights, changes.values));
            return archive->lay_out({.values = values, .provenance = changes.provenance});
          }};
}

}  // namespace ckavg::nemo
