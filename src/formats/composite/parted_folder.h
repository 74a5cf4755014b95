// A checkpoint that is a folder of parts, each of which is a checkpoint in a format that ckavg
// reads anyway: a file for each rank, a file for each object, a subfolder for each model.
//
// A layout's driver opens the parts, and says where in them the model's tensors are. The rest of
// ckavg then sees whole tensors under the model's own names, however they are split. In an output,
// each part is the donor's, with the average in every place that holds some of such a tensor.
#pragma once

#include <map>

#include "base/pattern.h"
#include "formats/driver.h"
#include "formats/side_files.h"

namespace ckavg {

struct FolderPart {
  enum class Use : uint8_t {
    model,      ///< It holds some of the model.
    further,    ///< It has weights of its own, which are averaged with the same part's elsewhere.
    resuming,   ///< The same, but it only repeats the model for a trainer to resume from.
    optimizer,  ///< It is dropped with the optimizer.
  };

  std::string name;  ///< Its file or subfolder. Empty if it is the folder itself.
  CheckpointPtr checkpoint;
  Use use = Use::model;
  SourcePtr file;  ///< Null for a folder.

  /// What the inputs' parts are matched by, where the name has a step in it.
  std::string key = name;

  /// Files that are of no use without it.
  std::vector<std::string> attendants;
};

class PartedFolder final : public Checkpoint {
 public:
  /// One of a part's entries.
  struct Stored {
    size_t part;
    size_t entry;
  };

  /// A box of a whole tensor, and its place in a stored one. As in a Join, that is either a box of
  /// the same extent or a run of a vector.
  struct Share {
    Stored stored;
    Box place;
    Box box;
  };

  /// `kind` must outlive it.
  PartedFolder(const Probe& probe, const Format& kind, Scope scope);

  /// Its weights are nowhere but in the optimizer's files.
  bool needs_optimizer = false;

  // A driver calls these in any order, and then `finish`.

  size_t add_part(FolderPart part);

  /// Opens the file or subfolder `name`, whatever its format.
  size_t open_part(const std::string& name, FolderPart::Use use);

  /// Makes a part's weights under `keys` the model's, as they are.
  void take_model(size_t number, const std::vector<std::string>& keys,
                  const std::string& prefix = {});

  /// The same for one tensor.
  void take_tensor(const std::string& name, Stored stored);

  /// Adds a tensor of the model, which is read from shares that fill it. It gives its number.
  size_t add_tensor(const std::string& name, DType dtype, const Shape& shape,
                    std::span<const Share> shares);

  /// A second name for it.
  void add_tie(const std::string& name, size_t tensor);

  /// A further place that has some of it, perhaps in another dtype. That is written but not read.
  void add_copy(size_t tensor, const Share& share);

  /// A stored tensor that is no more than a placeholder.
  void ignore(Stored stored) { value_sources_[stored.part][stored.entry].is_claimed = true; }

  /// A file that is copied, though its name is that of a file of weights.
  void keep_file(const std::string& name) { kept_.push_back(name); }

  /// A file that would be untrue of the output, which has `text` in its place unless that is empty.
  void replace_file(const std::string& name, const std::string& text) { replaced_[name] = text; }

  /// Takes in all else that the folder holds.
  void finish();

  [[nodiscard]] Scope scope() const { return scope_; }
  [[nodiscard]] const Checkpoint& part(size_t number) const { return *parts_[number].checkpoint; }
  [[nodiscard]] const Entry& entry(Stored stored) const {
    return part(stored.part).entries[stored.entry];
  }

  /// A share that is all of a stored tensor, and starts at `origin` in the whole one.
  [[nodiscard]] Share share_at(Stored stored, Shape origin = {}) const;

  [[nodiscard]] bool knows_its_model() const override { return true; }
  [[nodiscard]] bool stores_ties() const override { return part(0).stores_ties(); }
  [[nodiscard]] bool allows_new_shapes() const override;
  [[nodiscard]] Layout lay_out(const Changes& changes) const override;

 private:
  // Where the new value of a stored tensor comes from.
  struct ValueSource {
    bool is_claimed = false;
    std::optional<size_t> entry;                   // It is this entry of the folder,
    std::vector<std::pair<size_t, Share>> shares;  // or holds shares of these.
  };

  // The means in the dtypes that they are stored in. Tied tensors share one, and so stay tied.
  using Casts = std::map<std::pair<const Value*, DType>, ValuePtr>;

  [[nodiscard]] const Tensor& dense(Stored stored) const;
  [[nodiscard]] Piece piece_for(const Share& share, DType dtype, const Shape& shape) const;
  void take_side_files();
  void take_leftovers(size_t number);
  void check_in_place() const;

  [[nodiscard]] bool has_narrow_copy_of_mean(const Changes& changes) const;
  void check_changes(const Changes& changes) const;
  [[nodiscard]] std::vector<ValuePtr> values_of(size_t number, const Changes& changes,
                                                Casts& casts) const;
  [[nodiscard]] ValuePtr join_shares(Stored stored, const Changes& changes, Casts& casts) const;
  void add_to_layout(const FolderPart& part, const Changes& changes, Layout& layout) const;

  Scope scope_;
  Opening opening_;
  std::vector<FolderPart> parts_;
  std::vector<std::vector<ValueSource>> value_sources_;  // For each entry of each part.
  std::vector<std::string> kept_;
  std::map<std::string, std::string> replaced_;
  SideFiles others_;
  Diagnostics unread_;
  bool is_sharded_ = false;
};

/// The groups of `pattern` as numbers, by each of the folder's names that it matches.
std::map<std::string, std::vector<uint64_t>> numbered_names(const Probe& probe,
                                                            const Pattern& pattern);

[[noreturn]] void fail_for_missing_rank(const std::filesystem::path& folder, uint64_t rank,
                                        const std::string& name);

/// The metadata of a folder that says nothing of itself but for our record.
Metadata folder_metadata(const std::filesystem::path& folder, const Format& format);

}  // namespace ckavg
