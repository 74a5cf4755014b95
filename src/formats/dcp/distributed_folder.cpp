#include "formats/dcp/distributed_folder.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "formats/dcp/data_file.h"
#include "formats/dcp/integrity_file.h"
#include "formats/dcp/metadata_file.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg::dcp {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetadataFile = ".metadata";

constexpr Format kFormat = {.name = "distributed", .is_sharded = true};

// Throws if the folder has no .metadata, as after an unfinished save.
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

// Returns the name prefixes that hold optimizer state: keys that are named like an optimizer, and
// keys that contain param_groups.
Prefixes find_optimizers(const std::vector<Item>& items) {
  Prefixes prefixes;
  for (const Item& item : items) {
    // Megatron flattens the state itself, so the only trace of the nesting is the dots in the name.
    const std::vector<std::string> path = item.path.size() > 1 ? item.path : split(item.name, '.');
    std::string prefix;
    for (size_t i = 0; i + 1 < path.size(); ++i) {
      prefix += path[i] + '.';
      // With several optimizers, as for a mixture of experts, Megatron gives each optimizer a
      // prefix such as "chained_0.".
      const bool is_outermost = i == 0 || (i == 1 && path[0].starts_with("chained_"));
      if ((is_optimizer_key(path[i]) && (is_outermost || item.path.size() > 1)) ||
          path[i + 1] == "param_groups") {
        prefixes.insert(prefix);
        break;
      }
    }
  }
  return prefixes;
}

// Returns the length of the shortest of `prefixes` that `name` starts with, or 0 if there is none.
size_t prefix_size(std::string_view name, const Prefixes& prefixes) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (prefixes.contains(name.substr(0, dot + 1))) return dot + 1;
  }
  return 0;
}

class DistributedFolder final : public Checkpoint {
 public:
  DistributedFolder(const fs::path& folder, Scope scope, Opening opening)
      : Checkpoint(folder, kFormat), scope_(scope), is_lazy_(opening == Opening::lazy) {
    metadata = read_metadata(folder);
    metadata_file_ = open_input(folder / kMetadataFile);
    in_file(metadata_file_->label(), [&] { index_ = read_index(read_pickle()); });
    const Prefixes optimizers = find_optimizers(index_.items);
    for (const Item& item : index_.items) {
      optimizer_sizes_.push_back(prefix_size(item.name, optimizers));
    }
    list_data_files();
    if (!is_lazy_) for_each_waiting(data_files_.size(), [&](size_t file) { open_data(file); });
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
    if (scope == Scope::whole || is_lazy_) return;
    index_ = {};
    data_files_.clear();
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

    Layout layout;
    DataFileBuilder::Frames frames;
    const auto item_changes =
        std::make_shared<const ItemChanges>(ItemChanges{std::move(values), dropped});
    for (size_t file = 0; file < data_files_.size(); ++file) {
      OutputFile output = lay_out_data(file, *item_changes, frames, &written);
      output.defer([this, file, item_changes] {
        DataFileBuilder::Frames own_frames;
        open_data(file);
        return lay_out_data(file, *item_changes, own_frames, nullptr);
      });
      if (output.size > 0) layout.files.push_back(std::move(output));
    }
    const bool has_hashes = has_integrity_file(path);
    for (const std::string& name : side_files_.copied) {
      if (name != kIntegrityFile || !has_hashes) layout.files.push_back(copy_side_file(path, name));
    }
    layout.files.push_back(
        OutputFile::of_bytes(kMetadataFile, write_index(read_pickle(), written, dropped)));
    layout.diagnostics = side_files_.diagnostics();
    if (has_hashes) add_hashes(layout);
    if (!changes.drop_optimizer) warn_of_pickled_masters(layout.diagnostics);
    for (const std::string& name : side_files_.copied) {
      if (!open_side_weights(path, name, layout.diagnostics)) continue;
      layout.diagnostics.add(Code::weights_not_averaged,
                             "{} holds weights, and is the donor's, unchanged. Average that file "
                             "of each input separately",
                             quote(name));
    }
    check_in_place();  // Check again, because copying has only just opened the side files.
    return layout;
  }

 private:
  // Where a chunk's elements are. Most chunks fill their record in row-major order, and need no
  // `piece`.
  struct StoredChunk {
    RecordPtr record;  // Null if the chunk's item is not wanted.
    std::unique_ptr<const Piece> piece;
  };

  struct DataFile {
    std::vector<size_t> blobs;  // In the order that they are stored.
    std::mutex mutex;
    bool is_open = false;
    // Until the file is opened, an empty source that has only the file's name.
    SourcePtr source;
    std::vector<StoredChunk> chunks;  // One for each blob, once the file is open.
    RecordPtr placeholder;            // See `piece_of`.
  };

  // A placeholder has room for one element of any dtype.
  static constexpr uint64_t kPlaceholderBytes = 2 * sizeof(double);

  // For each item: its new value (null to copy the item), and whether the item is left out.
  struct ItemChanges {
    std::vector<ValuePtr> values;
    std::vector<bool> dropped;
  };

  void add_hashes(Layout& layout) const {
    if (!is_lazy_) {
      add_integrity_file(layout);
      return;
    }
    layout.diagnostics.add(
        Code::hashes_left_out,
        "{} is left out, since no one part has the hashes of all files. Load the "
        "output without verify_integrity",
        kIntegrityFile);
  }

  // One of the formats of Megatron's distributed optimizer saves all its state as one object.
  void warn_of_pickled_masters(Diagnostics& found) const {
    for (const Item& item : index_.items) {
      if (item.dtype || !contains(item.name, "optimizer.distributed.") ||
          !contains(item.name, ".param_state/"))
        continue;
      found.add(
          Code::master_weights,
          "the master weights are pickled in {}, and stay the donor's. So a resume would undo "
          "the average. Resume with --no-load-optim or --finetune",
          quote(item.name));
      return;
    }
  }

  void check_in_place() const {
    metadata_file_->check_in_place();
    if (is_lazy_) return;
    for_each_waiting(data_files_.size(),
                     [&](size_t i) { data_files_[i].source->check_in_place(); });
  }

  // Reads .metadata. The bytes are not cached, because they are large and are needed twice only for
  // the donor (the input that the output is modelled on).
  [[nodiscard]] std::string read_pickle() const {
    std::string bytes = whole_record(metadata_file_)->read(limits::kPickleBytes);
    metadata_file_->check_unchanged();
    return bytes;
  }

  [[nodiscard]] bool is_wanted(size_t item) const {
    return index_.items[item].dtype && (scope_ == Scope::whole || optimizer_sizes_[item] == 0);
  }

  void list_data_files() {
    for (const std::string& name : index_.files) {
      data_files_.emplace_back().source = source_from_bytes(path / name, "");
    }
    const auto offset_of = [&](size_t blob) { return index_.blobs[blob].offset; };
    for (const size_t blob : order_by(index_.blobs.size(), offset_of)) {
      data_files_[index_.blobs[blob].file].blobs.push_back(blob);
    }
  }

  const DataFile& open_data(size_t number) const {
    DataFile& file = data_files_[number];
    const std::scoped_lock lock(file.mutex);
    if (file.is_open) return file;
    const SourcePtr source = open_input(path / index_.files[number]);
    // The metadata is written last. So if .metadata has not been replaced, this data file is from
    // the same save.
    if (is_lazy_) metadata_file_->check_in_place();
    std::vector<size_t> wanted;
    for (const size_t blob : file.blobs) {
      source->check_range(index_.blobs[blob].offset, index_.blobs[blob].size);
      if (is_wanted(index_.blobs[blob].item)) wanted.push_back(blob);
    }
    std::vector<Piece> found = read_chunks(source, index_, wanted);
    file.chunks.reserve(file.blobs.size());
    for (auto next = found.begin(); const size_t blob : file.blobs) {
      StoredChunk& chunk = file.chunks.emplace_back();
      if (!is_wanted(index_.blobs[blob].item)) continue;
      Piece& piece = *next++;
      chunk.record = piece.record;
      const Shape& extent = piece.box.extent;
      // `locate` returns a reference, so a lazily opened file keeps every piece.
      if (is_lazy_ || piece.offset > 0 ||
          piece.strides != packed_strides(extent, row_major(extent.size()))) {
        chunk.piece = std::make_unique<const Piece>(std::move(piece));
      }
    }
    file.source = source;
    file.is_open = true;
    return file;
  }

  // Lays out one data file. If `written` is not null, records each blob's new offset and size
  // there.
  OutputFile lay_out_data(size_t number, const ItemChanges& item_changes,
                          DataFileBuilder::Frames& frames, Index* written) const {
    const DataFile& file = data_files_[number];
    DataFileBuilder builder(index_.files[number]);
    for (size_t i = 0; i < file.blobs.size(); ++i) {
      const Blob& blob = index_.blobs[file.blobs[i]];
      if (item_changes.dropped[blob.item]) continue;
      const uint64_t start = builder.size();
      if (item_changes.values[blob.item]) {
        builder.add_mean(item_changes.values[blob.item], index_.box_of(blob), frames);
      } else {
        builder.add_copy(file.source, blob, file.is_open ? file.chunks[i].record : nullptr);
      }
      if (written == nullptr) continue;
      written->blobs[file.blobs[i]].offset = start;
      written->blobs[file.blobs[i]].size = builder.size() - start;
    }
    return std::move(builder).finish();
  }

  // Returns the piece for one of a file's chunks. If the folder is opened lazily, the piece is a
  // placeholder, whose record stands for the file and whose offset stands for the chunk's number.
  Piece piece_of(size_t number, size_t chunk) {
    DataFile& file = data_files_[number];
    Box box = index_.box_of(index_.blobs[file.blobs[chunk]]);
    if (!is_lazy_) {
      const StoredChunk& stored = file.chunks[chunk];
      return stored.piece ? *stored.piece : Piece::packed(stored.record, std::move(box));
    }
    if (!file.placeholder) {
      file.placeholder = std::make_shared<Record>(
          Record{.source = file.source, .size = file.blobs.size() * kPlaceholderBytes});
      files_of_placeholders_.emplace(file.placeholder.get(), number);
    }
    const size_t rank = box.extent.size();
    return {file.placeholder, chunk * kPlaceholderBytes, std::move(box), Shape(rank)};
  }

  [[nodiscard]] const Piece& locate(const Piece& placeholder) const {
    const DataFile& file = open_data(files_of_placeholders_.at(placeholder.record.get()));
    return *file.chunks[placeholder.offset / kPlaceholderBytes].piece;
  }

  void add_entries() {
    // For each item, the numbers of each chunk's file and of the chunk within that file.
    std::vector<std::vector<std::pair<uint32_t, uint32_t>>> places(index_.items.size());
    for (size_t number = 0; number < data_files_.size(); ++number) {
      for (uint32_t chunk = 0; const size_t blob : data_files_[number].blobs) {
        places[index_.blobs[blob].item].emplace_back(static_cast<uint32_t>(number), chunk++);
      }
    }
    for (size_t i = 0; i < places.size(); ++i) {
      if (!is_wanted(i)) continue;
      const Item& item = index_.items[i];
      std::vector<Piece> pieces;
      for (const auto& [file, chunk] : places[i]) pieces.push_back(piece_of(file, chunk));
      Tensor tensor = in_file(path.native(), [&] {
        return Tensor::with_compact_pieces(item.name, *item.dtype, item.shape, std::move(pieces));
      });
      if (is_lazy_) tensor.locate = std::bind_front(&DistributedFolder::locate, this);
      Entry entry{item.name, std::move(tensor)};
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

  Scope scope_;
  bool is_lazy_;
  SourcePtr metadata_file_;
  Index index_;
  mutable std::deque<DataFile> data_files_;  // One for each of the index's files.
  std::unordered_map<const Record*, size_t> files_of_placeholders_;
  // For each item, the length of the optimizer prefix in its name, or 0.
  std::vector<size_t> optimizer_sizes_;
  SideFiles side_files_;
};

bool recognises(const Probe& probe) {
  if (!probe.is_folder) return false;
  const auto is_data = [](const std::string& name) { return name.ends_with(".distcp"); };
  if (std::ranges::any_of(probe.names, is_data)) return true;
  if (!probe.has(kMetadataFile) || !is_file(probe.path / kMetadataFile)) return false;
  // Other programs use that name too, but not for a pickle.
  const SourcePtr file = open_input(probe.path / kMetadataFile);
  return file->size() > 0 && file->read(0, 1) == "\x80";
}

CheckpointPtr open(const Probe& probe, Scope scope) {
  return std::make_shared<DistributedFolder>(probe.path, scope, probe.opening);
}

}  // namespace

const Driver kDriver = {
    .recognises = recognises, .open = open, .read_metadata = [](const Probe& probe) {
      return read_metadata(probe.path);
    }};

}  // namespace ckavg::dcp
