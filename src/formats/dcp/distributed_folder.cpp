#include "formats/dcp/distributed_folder.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "formats/dcp/metadata_file.h"
#include "formats/side_files.h"
#include "formats/torch/tensor_zip.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/files.h"

namespace ckavg::dcp {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetadataFile = ".metadata";

constexpr Format kFormat = {.name = "distributed"};

// It throws for an unfinished save.
Metadata read_metadata(const fs::path& folder) {
  if (is_file(folder / kMetadataFile))
    return {.provenance = read_folder_provenance(folder), .format = kFormat.name};
  if (is_file(folder / "__0.metadata")) {
    fail(ErrorKind::unsupported,
         "{} has a .metadata for each rank. Save it with use_collectives=True",
         quote(folder.native()));
  }
  fail(ErrorKind::corrupt, "{} has no .metadata, so its save did not finish",
       quote(folder.native()));
}

using Prefixes = std::set<std::string, std::less<>>;  // Each ends in a dot.

// The names that hold an optimizer: those called so, and whatever has param_groups.
Prefixes find_optimizers(const std::vector<Item>& items) {
  Prefixes prefixes;
  for (const Item& item : items) {
    // Megatron flattens the state itself, which leaves only the dots.
    const std::vector<std::string> path = item.path.size() > 1 ? item.path : split(item.name, '.');
    std::string prefix;
    for (size_t i = 0; i + 1 < path.size(); ++i) {
      prefix += path[i] + '.';
      if ((is_optimizer_key(path[i]) && (i == 0 || item.path.size() > 1)) ||
          path[i + 1] == "param_groups") {
        prefixes.insert(prefix);
        break;
      }
    }
  }
  return prefixes;
}

// The size of the shortest of `prefixes` that starts `name`, or 0.
size_t prefix_size(std::string_view name, const Prefixes& prefixes) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (prefixes.contains(name.substr(0, dot + 1))) return dot + 1;
  }
  return 0;
}

// Writes the blobs of one data file, one after another.
class DataFileBuilder {
 public:
  using Frames = std::map<std::pair<DType, Shape>, std::shared_ptr<const pytorch::TensorZip>>;

  explicit DataFileBuilder(std::string name) : file_{.name = std::move(name)} {}

  [[nodiscard]] uint64_t size() const { return file_.size; }

  void add_mean(const ValuePtr& value, const Box& box, Frames& frames) {
    auto& zip = frames[{value->dtype, box.extent}];
    if (!zip) zip = std::make_shared<pytorch::TensorZip>(value->dtype, box.extent);
    zips_.emplace_back(file_.ranges.size(), zip);
    file_.ranges.push_back({file_.size + zip->data_offset(),
                            Elements{value, box, row_major(box.extent.size())}, Crc::crc32});
    file_.size += zip->size();
  }

  // A tensor's storage is copied as its own record, so that its checksum is verified on the way.
  void add_copy(const SourcePtr& source, const Blob& blob, const RecordPtr& storage) {
    const auto between = [&](uint64_t start, uint64_t end) {
      add(std::make_shared<Record>(Record{.source = source, .offset = start, .size = end - start}));
    };
    const bool is_stored = storage && storage->source == source;
    between(blob.offset, is_stored ? storage->offset : blob.offset + blob.size);
    if (!is_stored) return;
    add(storage);
    between(storage->offset + storage->size, blob.offset + blob.size);
  }

  OutputFile finish() && {
    file_.frame = [zips = std::move(zips_)](const OutputFile& self, const Layout& /*all*/) {
      std::vector<Patch> patches;
      for (const auto& [number, zip] : zips) {
        const Range& range = self.ranges[number];
        auto [before, after] = zip->frame(range.checksum);
        patches.push_back({range.offset - zip->data_offset(), std::move(before)});
        patches.push_back({range.offset + size_of(range.content), std::move(after)});
      }
      return patches;
    };
    return std::move(file_);
  }

 private:
  void add(const RecordPtr& record) {
    file_.ranges.push_back({file_.size, record});
    file_.size += record->size;
  }

  OutputFile file_;
  std::vector<std::pair<size_t, std::shared_ptr<const pytorch::TensorZip>>> zips_;  // By range.
};

class DistributedFolder final : public Checkpoint {
 public:
  DistributedFolder(const fs::path& folder, Scope scope)
      : Checkpoint(folder, kFormat), scope_(scope) {
    metadata = read_metadata(folder);
    metadata_file_ = open_input(folder / kMetadataFile);
    in_file(metadata_file_->label(), [&] { index_ = read_index(read_pickle()); });
    for (const std::string& name : index_.files) sources_.push_back(open_input(folder / name));
    check_in_place();
    add_entries();

    std::vector<std::string> used = index_.files;
    used.emplace_back(kMetadataFile);
    side_files_ = find_side_files(folder, used);
    // A rank with nothing to save leaves a data file that the metadata does not name.
    std::erase_if(side_files_.stale,
                  [](const std::string& name) { return name.ends_with(".distcp"); });
    inner_checkpoints = side_files_.checkpoints;
    for (const auto* names : {&used, &side_files_.copied}) {
      for (const std::string& name : *names) files.push_back(folder / name);
    }
    if (scope != Scope::whole) index_ = {};
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    if (scope_ != Scope::whole) throw std::logic_error("only a whole checkpoint can be laid out");
    Index written = index_;
    std::vector<ValuePtr> values(index_.items.size());
    std::vector<bool> dropped(index_.items.size());
    for (size_t item = 0, entry = 0; item < values.size(); ++item) {
      if (index_.items[item].dtype) values[item] = changes.values[entry++];
      if (values[item]) written.items[item].dtype = values[item]->dtype;
      dropped[item] = changes.drop_optimizer && optimizer_sizes_[item] > 0;
    }

    std::vector<DataFileBuilder> builders(index_.files.begin(), index_.files.end());
    DataFileBuilder::Frames frames;
    for (const size_t number : in_stored_order()) {
      const Blob& blob = index_.blobs[number];
      if (dropped[blob.item]) continue;
      DataFileBuilder& builder = builders[blob.file];
      written.blobs[number].offset = builder.size();
      if (values[blob.item]) {
        builder.add_mean(values[blob.item], blob.box, frames);
      } else {
        builder.add_copy(sources_[blob.file], blob, storages_[number]);
      }
      written.blobs[number].size = builder.size() - written.blobs[number].offset;
    }

    Layout layout;
    for (DataFileBuilder& builder : builders) {
      if (builder.size() > 0) layout.files.push_back(std::move(builder).finish());
    }
    for (const std::string& name : side_files_.copied) {
      layout.files.push_back(copy_side_file(path, name));
    }
    layout.files.push_back(
        OutputFile::of_bytes(kMetadataFile, write_index(read_pickle(), written, dropped)));
    layout.diagnostics = side_files_.diagnostics();
    for (const std::string& name : side_files_.copied) {
      if (!open_side_weights(path, name, layout.diagnostics)) continue;
      layout.diagnostics.add(Code::weights_not_averaged,
                             "{} holds weights, and is the donor's. Average those files apart",
                             quote(name));
    }
    check_in_place();  // The side files were opened only now.
    return layout;
  }

 private:
  void check_in_place() const {
    metadata_file_->check_in_place();
    for (const SourcePtr& source : sources_) source->check_in_place();
  }

  // It is large, and only the donor's is needed twice, so it is not kept.
  [[nodiscard]] std::string read_pickle() const {
    std::string bytes = whole_record(metadata_file_)->read(limits::kPickleBytes);
    metadata_file_->check_unchanged();
    return bytes;
  }

  [[nodiscard]] std::vector<size_t> in_stored_order() const {
    return order_by(index_.blobs.size(), [&](size_t i) {
      return std::pair(index_.blobs[i].file, index_.blobs[i].offset);
    });
  }

  void add_entries() {
    const Prefixes optimizers = find_optimizers(index_.items);
    for (const Item& item : index_.items) {
      optimizer_sizes_.push_back(prefix_size(item.name, optimizers));
    }
    const auto is_wanted = [&](size_t item) {
      return index_.items[item].dtype && (scope_ == Scope::whole || optimizer_sizes_[item] == 0);
    };

    std::vector<std::vector<Piece>> pieces(index_.items.size());
    storages_.resize(index_.blobs.size());
    for (const size_t number : in_stored_order()) {
      const Blob& blob = index_.blobs[number];
      sources_[blob.file]->check_range(blob.offset, blob.size);
      if (!is_wanted(blob.item)) continue;
      pieces[blob.item].push_back(
          in_file(sources_[blob.file]->label(), [&] { return read_chunk(blob); }));
      storages_[number] = pieces[blob.item].back().record;
    }
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (!is_wanted(i)) continue;
      const Item& item = index_.items[i];
      Entry entry{item.name, in_file(path.native(), [&] {
                    return Tensor(item.name, *item.dtype, item.shape, std::move(pieces[i]));
                  })};
      // torchtitan puts the weights at the top, and the rest of the state in mappings beside them.
      if (item.path.size() > 1) {
        entry.path = {{Segment::Kind::mapping, item.name.size() - item.path.back().size() - 1}};
      }
      if (optimizer_sizes_[i] > 0) {
        entry.role = Role::optimizer;
        entry.path = {{Segment::Kind::optimizer, optimizer_sizes_[i] - 1}};
      }
      entries.push_back(std::move(entry));
    }
  }

  [[nodiscard]] Piece read_chunk(const Blob& blob) const {
    const Item& item = index_.items[blob.item];
    const Tensor chunk =
        pytorch::read_tensor_zip(sources_[blob.file], blob.offset, blob.size, item.name);
    if (chunk.dtype() != item.dtype || chunk.shape() != blob.box.extent) {
      fail(ErrorKind::corrupt, "the chunk of {} at {} should be {} {}, but is {} {}",
           quote(item.name), to_string(blob.box.origin), name_of(*item.dtype),
           to_string(blob.box.extent), name_of(chunk.dtype()), to_string(chunk.shape()));
    }
    if (chunk.conjugated || chunk.negated) {
      fail(ErrorKind::unsupported, "a chunk of {} is a lazily conjugated or negated view",
           quote(item.name));
    }
    Piece piece = chunk.pieces().front();
    piece.box.origin = blob.box.origin;
    // In its zip it is "data/0", as every other chunk is.
    Record record = *piece.record;
    record.name = item.name;
    piece.record = std::make_shared<Record>(std::move(record));
    return piece;
  }

  Scope scope_;
  SourcePtr metadata_file_;
  Index index_;
  std::vector<SourcePtr> sources_;       // One for each of the index's files.
  std::vector<RecordPtr> storages_;      // One for each blob. Null if it is not a tensor.
  std::vector<size_t> optimizer_sizes_;  // How much of each item's name is an optimizer's, or 0.
  SideFiles side_files_;
};

bool recognises(const Probe& probe) {
  if (!probe.is_folder) return false;
  const auto is_data = [](const std::string& name) { return name.ends_with(".distcp"); };
  if (std::ranges::any_of(list_folder(probe.path), is_data)) return true;
  if (!is_file(probe.path / kMetadataFile)) return false;
  // Other programs use that name too, but not for a pickle.
  const SourcePtr file = open_input(probe.path / kMetadataFile);
  return file->size() > 0 && file->read(0, 1) == "\x80";
}

CheckpointPtr open(const Probe& probe, Scope scope) {
  return std::make_shared<DistributedFolder>(probe.path, scope);
}

}  // namespace

const Driver kDriver = {
    .recognises = recognises, .open = open, .read_metadata = [](const Probe& probe) {
      return read_metadata(probe.path);
    }};

}  // namespace ckavg::dcp
