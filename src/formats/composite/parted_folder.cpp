// Assembles a PartedFolder from its parts. parted_layout.cpp does the reverse, for an output.

#include "formats/composite/parted_folder.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "model/provenance.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg {

namespace fs = std::filesystem;

namespace {

// Returns any one of a part's files, or null. The part has already checked that its own files
// existed together, so checking one file stands for checking them all.
const Source* any_source_of(const Checkpoint& part) {
  for (const Entry& entry : part.entries) {
    const Tensor* tensor = entry.tensor();
    if (tensor == nullptr || tensor->bytes() == 0 || !tensor->has_pieces()) continue;
    if (const RecordPtr& record = tensor->first_piece().record) return record->source.get();
  }
  return nullptr;
}

}  // namespace

PartedFolder::PartedFolder(const Probe& probe, const Format& kind, Scope scope)
    : Checkpoint(probe.path, kind), scope_(scope), opening_(probe.opening) {
  metadata = folder_metadata(path, kind);
}

size_t PartedFolder::add_part(FolderPart part) {
  value_sources_.emplace_back(part.checkpoint->entries.size());
  diagnostics.add(part.checkpoint->diagnostics);
  std::ranges::copy(part.checkpoint->files, std::back_inserter(files));
  parts_.push_back(std::move(part));
  return parts_.size() - 1;
}

size_t PartedFolder::open_part(const std::string& name, FolderPart::Use use) {
  const SourcePtr file = is_folder(path / name) ? nullptr : open_input(path / name);
  return add_part({.name = name,
                   .checkpoint = file ? open_checkpoint_file(file, scope_)
                                      : open_checkpoint(path / name, scope_, opening_),
                   .use = use,
                   .file = file});
}

void PartedFolder::take_model(size_t number, const std::vector<std::string>& keys,
                              const std::string& prefix) {
  const Checkpoint& inner = part(number);
  for (const auto& [name, index] :
       in_file(inner.path.native(), [&] { return inner.weights(keys); }).items) {
    take_tensor(prefix + name, {number, index});
  }
  has_whole_tensors = has_whole_tensors && inner.has_whole_tensors;
  if (config_folder.empty()) config_folder = inner.config_folder;
}

void PartedFolder::take_tensor(const std::string& name, Stored stored) {
  value_sources_[stored.part][stored.entry] = {.is_claimed = true, .entry = entries.size()};
  entries.push_back({name, entry(stored).data, entry(stored).role});
}

const Tensor& PartedFolder::dense(Stored stored) const {
  const Tensor* tensor = entry(stored).tensor();
  if (tensor == nullptr || tensor->pieces().size() != 1 || tensor->conjugated || tensor->negated) {
    fail(ErrorKind::unsupported, "{}: {} is a share of a weight, but is not a plain array",
         quote(part(stored.part).path.native()), quote(entry(stored).name));
  }
  return *tensor;
}

PartedFolder::Share PartedFolder::share_at(Stored stored, Shape origin) const {
  const Shape& extent = dense(stored).shape();
  if (origin.empty()) origin.resize(extent.size());
  return {stored, Box::whole(extent), {std::move(origin), extent}};
}

Piece PartedFolder::piece_for(const Share& share, DType dtype, const Shape& shape) const {
  const Tensor& stored = dense(share.stored);
  if (stored.dtype() != dtype) {
    fail(ErrorKind::corrupt, "{}: {} is {}, but another rank's share is {}",
         quote(part(share.stored.part).path.native()), quote(entry(share.stored).name),
         name_of(stored.dtype()), name_of(dtype));
  }
  Piece piece = stored.first_piece();
  piece.box = share.box;
  if (stored.shape().size() != 1) return piece;
  const uint64_t step = piece.strides.front();
  piece.offset += share.place.origin.front() * step * size_of(dtype);
  piece.strides = packed_strides(shape, row_major(shape.size()));
  for (uint64_t& stride : piece.strides) stride = checked_multiply(stride, step);
  return piece;
}

std::vector<Piece> PartedFolder::pieces_for(std::span<const Share> shares, DType dtype,
                                            const Shape& shape) const {
  std::vector<Piece> pieces;
  for (const Share& share : shares) {
    if (volume(share.box.extent) > 0) pieces.push_back(piece_for(share, dtype, shape));
  }
  return pieces;
}

size_t PartedFolder::add_tensor(const std::string& name, DType dtype, const Shape& shape,
                                std::span<const Share> shares) {
  std::vector<Piece> pieces = pieces_for(shares, dtype, shape);
  entries.push_back({name, in_file(path.native(),
                                   [&] { return Tensor(name, dtype, shape, std::move(pieces)); })});
  for (const Share& share : shares) add_copy(entries.size() - 1, share);
  return entries.size() - 1;
}

size_t PartedFolder::add_partitioned_tensor(const std::string& name, const Shape& shape,
                                            const ShareFinder& find_shares) {
  const std::vector<Share> shares = find_shares.near(Box::whole(shape));
  if (shares.empty()) return add_tensor(name, DType::float32, shape, shares);
  const DType dtype = dense(shares.front().stored).dtype();
  const auto find_pieces = [this, dtype, shape, near = find_shares.near](const Box& box) {
    return pieces_for(near(box), dtype, shape);
  };
  entries.push_back({name, in_file(path.native(), [&] {
                       return Tensor::with_computed_pieces(name, dtype, shape, find_pieces);
                     })});
  for (const Share& share : shares) ignore(share.stored);
  is_sharded_ = true;
  partitioned_.emplace_back(entries.size() - 1, find_shares);
  return entries.size() - 1;
}

void PartedFolder::add_tie(const std::string& name, size_t tensor) {
  Entry tie = entries[tensor];
  tie.name = name;
  entries.push_back(std::move(tie));
}

void PartedFolder::add_copy(size_t tensor, const Share& share) {
  const DType stored = dense(share.stored).dtype();
  const DType whole = entries[tensor].tensor()->dtype();
  if (family_of(stored) != family_of(whole)) {
    fail(ErrorKind::unsupported, "{} has {} both as {} and as {}. Is it quantised?",
         quote(path.native()), quote(entries[tensor].name), name_of(whole), name_of(stored));
  }
  ignore(share.stored);
  is_sharded_ = true;
  if (scope_ != Scope::whole || volume(share.box.extent) == 0) return;
  value_sources_[share.stored.part][share.stored.entry].shares.emplace_back(tensor, share);
}

void PartedFolder::take_side_files() {
  std::vector<std::string> used = kept_;
  for (const auto& [name, text] : replaced_) used.push_back(name);
  for (const FolderPart& part : parts_) {
    // This part is the folder itself, and has handled the side files.
    if (part.name.empty()) return;
    used.push_back(part.name);
    std::ranges::copy(part.companion_files, std::back_inserter(used));
  }
  others_ = find_side_files(path, used);
  inner_checkpoints = others_.checkpoints;
  std::erase_if(others_.copied, [&](const std::string& name) {
    if (is_optimizer_file(name)) optimizer_file_bytes += status_of(path / name).version.size;
    const CheckpointPtr opened = open_side_weights(path, name, unread_);
    if (opened) add_part({.name = name, .checkpoint = opened, .use = FolderPart::Use::further});
    return opened != nullptr;
  });
  std::ranges::copy(kept_, std::back_inserter(others_.copied));
  for (const std::string& name : others_.copied) files.push_back(path / name);
}

// Adds a part's entries that are not the model's. Their names start with the part's key, and only
// that key selects them.
void PartedFolder::take_leftovers(size_t number) {
  const FolderPart& part = parts_[number];
  const std::string prefix = part.key.empty() ? "" : part.key + '.';
  for (size_t i = 0; i < value_sources_[number].size(); ++i) {
    if (value_sources_[number][i].is_claimed) continue;
    value_sources_[number][i].entry = entries.size();
    Entry& added = entries.emplace_back(part.checkpoint->entries[i]);
    if (part.use == FolderPart::Use::optimizer) added.role = Role::optimizer;
    if (part.key.empty()) continue;
    added.name = added.name.empty() ? part.key : prefix + added.name;
    added.path = inside({Segment::Kind::file, part.key.size()}, added.path);
  }

  const bool is_for_resuming = part.use == FolderPart::Use::resuming;
  if (is_for_resuming || part.use == FolderPart::Use::further) {
    side_files.push_back(
        {.key = part.key, .needs_averaging = is_for_resuming, .is_for_resuming = is_for_resuming});
  }
  for (SideFile inner : part.checkpoint->side_files) {
    inner.key.insert(0, prefix);
    side_files.push_back(std::move(inner));
  }
  optimizer_file_bytes += part.checkpoint->optimizer_file_bytes;
  if (part.name.empty()) inner_checkpoints = part.checkpoint->inner_checkpoints;
}

void PartedFolder::finish() {
  take_side_files();
  for (size_t number = 0; number < parts_.size(); ++number) take_leftovers(number);
  check_in_place();
}

void PartedFolder::check_in_place() const {
  std::vector<const Source*> sources;
  for (const FolderPart& part : parts_) {
    const Source* source = part.file ? part.file.get() : any_source_of(*part.checkpoint);
    if (source != nullptr) sources.push_back(source);
  }
  for_each_waiting(sources.size(), [&](size_t i) { sources[i]->check_in_place(); });
}

std::map<std::string, std::vector<uint64_t>> numbered_names(const Probe& probe,
                                                            const Pattern& pattern) {
  std::map<std::string, std::vector<uint64_t>> found;
  for (const std::string& name : probe.names) {
    const std::optional<Pattern::Groups> groups = pattern.match(name);
    if (!groups) continue;
    std::vector<uint64_t>& numbers = found[name];
    for (const std::string& group : *groups) {
      if (group.empty()) continue;
      numbers.push_back(static_cast<uint64_t>(parse_integer(group).value_or(-1)));
      in_file(probe.path.native(), [&] { limits::kRanks.check(numbers.back()); });
    }
  }
  return found;
}

void fail_for_missing_rank(const fs::path& folder, uint64_t rank, const std::string& name) {
  fail(ErrorKind::corrupt,
       "{} lacks rank {}: it has no {}. Did every rank finish saving, and were the files of every "
       "machine gathered?",
       quote(folder.native()), rank, quote(name));
}

Metadata folder_metadata(const fs::path& folder, const Format& format) {
  return {.provenance = read_folder_provenance(folder), .format = format.name};
}

}  // namespace ckavg
