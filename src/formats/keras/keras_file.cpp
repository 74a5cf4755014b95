#include "formats/keras/keras_file.h"

#include <algorithm>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "codec/hdf5.h"
#include "codec/zip.h"
#include "formats/zip_output.h"
#include "model/weight_keys.h"

namespace ckavg::keras {
namespace {

constexpr Format kArchive = {.name = "keras", .suffix = ".keras", .keeps_integers = true};
// Keras 3 uses this suffix to tell its own weight files from those of Keras 2.
constexpr Format kWeights = {.name = "hdf5", .suffix = ".weights.h5", .keeps_integers = true};
constexpr Format kOtherHdf5 = {.name = "hdf5", .suffix = ".h5", .keeps_integers = true};
constexpr std::string_view kWeightsMember = "model.weights.h5";

// In a plain HDF5 file, the provenance record follows the end of the HDF5 data, where libhdf5 does
// not look.
constexpr std::string_view kTrailerStart = "\nckavg ";

Entry entry_for(const hdf5::Dataset& dataset, const RecordPtr& file) {
  const std::string& name = dataset.name;
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::name, dataset.dtype);
  const Shape shape = dtype ? dataset.shape : Shape{dataset.size};
  Piece piece = Piece::packed(file, Box::whole(shape));
  piece.offset = dataset.offset;
  const Tensor tensor(name, dtype.value_or(DType::uint8), shape, {piece});
  if (tensor.bytes() != dataset.size) {
    fail(ErrorKind::corrupt, "{} has {}, which do not fit its shape {}", quote(name),
         count_of(dataset.size, "byte"), to_string(shape));
  }
  Entry entry{name, tensor};
  if (!dtype) entry.data = Opaque{.what = "an array of an unknown type", .parts = {tensor}};

  // A model may have several optimizers, as "d_optimizer" and "g_optimizer".
  const std::string top = name.substr(0, name.find('/'));
  if (top.ends_with("optimizer") || is_one_of(top, {"optimizers", "optimizer_weights"})) {
    entry.role = Role::optimizer;
  } else if (is_one_of(top, {"metrics", "_metrics"})) {
    entry.role = Role::bookkeeping;
  }
  return entry;
}

class KerasFile final : public Checkpoint {
 public:
  KerasFile(const SourcePtr& file, const Format& kind, Scope scope)
      : Checkpoint(file->label(), kind) {
    files = {path};
    metadata.format = format.name;
    RecordPtr weights = &format == &kArchive ? open_archive(file) : whole_record(file);
    if (&format == &kArchive && scope == Scope::metadata) return;

    contents_ = hdf5::read(*weights);
    for (const hdf5::Dataset& dataset : contents_.datasets) {
      entries.push_back(entry_for(dataset, weights));
    }
    bytes_.emplace(Tensor::bytes_of(weights));
    if (&format == &kArchive) return;
    const uint64_t trailer_size = std::min(file->size() - contents_.size, 16 * limits::kMiB);
    const std::string trailer = file->read(contents_.size, trailer_size);
    if (trailer.starts_with(kTrailerStart))
      metadata.provenance = trailer.substr(kTrailerStart.size());
  }

  [[nodiscard]] bool knows_its_model() const override { return true; }

  [[nodiscard]] Weights weights(const std::vector<std::string>& keys) const override {
    Weights chosen{.keys = keys.empty() ? std::vector<std::string>{""} : keys};
    for (size_t i = 0; i < entries.size(); ++i) {
      const auto selects = [&](const std::string& key) {
        return key.empty() ? entries[i].role == Role::weight
                           : (entries[i].name + '/').starts_with(key + '/');
      };
      if (std::ranges::any_of(chosen.keys, selects)) chosen.items.push_back({entries[i].name, i});
    }
    if (chosen.items.empty()) {
      fail(ErrorKind::selection, "it has no weights{}",
           keys.empty() ? "" : " under " + quote_some(keys));
    }
    return chosen;
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    if (changes.casts(entries) || changes.drop_optimizer) {
      fail(ErrorKind::unsupported,
           "{} does not apply to a Keras file, whose output is the donor with other values in it. "
           "Add --format safetensors for the weights alone",
           changes.casts(entries) ? changes.cast_option() : "--drop-optimizer");
    }
    std::vector<Content> contents = in_file(path.native(), [&] { return patched(changes); });
    if (&format == &kArchive) {
      std::vector<ZipMember> written;
      for (const RecordPtr& member : members_) {
        const bool is_weights = member->name == kWeightsMember;
        written.push_back({member->name, is_weights ? contents : std::vector<Content>{member}});
      }
      return Layout::single(lay_out_zip_members(written, changes.provenance));
    }
    if (!changes.provenance.empty()) {
      contents.emplace_back(whole_record(
          source_from_bytes("the output", std::string(kTrailerStart) + changes.provenance)));
    }
    OutputFile file;
    for (const Content& content : contents) {
      file.ranges.push_back({file.size, content});
      file.size += size_of(content);
    }
    return Layout::single(std::move(file));
  }

 private:
  RecordPtr open_archive(const SourcePtr& file) {
    zip::Reader zip(file, 0, file->size());
    for (const std::string_view name : zip.names()) members_.push_back(zip.find(name));
    metadata.provenance = provenance_in_comment(zip.comment());
    RecordPtr weights = zip.find(kWeightsMember);
    if (!weights) fail(ErrorKind::unsupported, "it is a Keras archive with no {}", kWeightsMember);
    return weights;
  }

  // Returns the contents of the output's HDF5 file: this file's bytes, with the new values in place
  // of the old.
  [[nodiscard]] std::vector<Content> patched(const Changes& changes) const {
    const std::vector<hdf5::Dataset>& datasets = contents_.datasets;
    const ValuePtr donor = Value::copy_of(path, bytes_.value());
    std::vector<Content> contents;
    uint64_t end = 0;
    const auto copy_up_to = [&](uint64_t offset) {
      contents.emplace_back(Elements{donor, {{end}, {offset - end}}, {0}});
    };
    const Value* last = nullptr;
    for (const size_t i : order_by(datasets.size(), [&](size_t j) { return datasets[j].offset; })) {
      const ValuePtr& value = changes.values[i];
      if (!value || value.get() == last || datasets[i].size == 0) continue;
      if (datasets[i].offset < end) {
        fail(ErrorKind::corrupt, "{} shares its bytes with another dataset",
             quote(datasets[i].name));
      }
      copy_up_to(datasets[i].offset);
      contents.emplace_back(Elements::whole(value));
      end = datasets[i].offset + datasets[i].size;
      last = value.get();
    }
    copy_up_to(contents_.size);
    return contents;
  }

  std::vector<RecordPtr> members_;  // The zip's members. Empty for a plain HDF5 file.
  hdf5::File contents_;             // Has one dataset for each entry.
  std::optional<Tensor> bytes_;     // The whole HDF5 file, as a tensor of bytes.
};

bool is_archive(const Probe& probe) {
  return is_one_of(zip::first_name(probe.head), {"metadata.json", "config.json", kWeightsMember});
}

bool recognises(const Probe& probe) {
  return probe.head.starts_with(hdf5::kMagic) || is_archive(probe);
}

CheckpointPtr open(const Probe& probe, Scope scope) {
  const std::string& label = probe.file->label();
  const Format& bare = label.ends_with(kWeights.suffix) ? kWeights : kOtherHdf5;
  return in_file(label, [&] {
    return std::make_shared<KerasFile>(probe.file, is_archive(probe) ? kArchive : bare, scope);
  });
}

}  // namespace

const Driver kDriver = {.recognises = recognises, .open = open};

}  // namespace ckavg::keras
