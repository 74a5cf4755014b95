// A checkpoint that is a folder of parts. Each part is itself a checkpoint in a format that ckavg
// reads: a file for each rank, a file for each object, or a subfolder for each model.
//
// A layout's driver opens the parts, and declares where in them the model's tensors are. The rest
// of ckavg then sees whole tensors under the model's own names, however the tensors are split. An
// output is a copy of each part of the donor (the input that supplies whatever is not averaged),
// with the average written to every place that stores some of an averaged tensor.
#pragma once

#include <map>

#include "base/pattern.h"
#include "formats/driver.h"
#include "formats/side_files.h"

namespace ckavg {

struct FolderPart {
  enum class Use : uint8_t {
    model,      ///< Holds some of the model.
    further,    ///< Holds other weights, which are averaged with the same part of the other inputs.
    resuming,   ///< Like `further`, but only repeats the model for a trainer to resume from.
    optimizer,  ///< Holds optimizer state, which --drop-optimizer leaves out.
  };

  std::string name;  ///< The part's file or subfolder. Empty if the part is the folder itself.
  CheckpointPtr checkpoint;
  Use use = Use::model;
  SourcePtr file;  ///< Null for a folder.

  /// The name by which parts are matched across inputs. Differs from `name` if `name` contains a
  /// step number.
  std::string key = name;

  /// Files that are useless without this part, and are copied only if the part is written.
  std::vector<std::string> companion_files;
};

class PartedFolder final : public Checkpoint {
 public:
  /// Identifies a stored tensor: one entry of one part.
  struct Stored {
    size_t part;
    size_t entry;
  };

  /// Says that `box` of a whole tensor is stored at `place` in the tensor `stored`. As in a Join,
  /// `place` is either a box of the same extent or a contiguous range of a flat vector.
  struct Share {
    Stored stored;
    Box place;
    Box box;
  };

  /// `kind` must outlive the folder.
  PartedFolder(const Probe& probe, const Format& kind, Scope scope);

  /// Whether the weights exist only in the optimizer's files, which therefore cannot be dropped.
  bool needs_optimizer = false;

  // A driver calls the following methods in any order, and then calls `finish`.

  size_t add_part(FolderPart part);

  /// Opens the file or subfolder `name`, whatever its format, and adds it as a part. Returns the
  /// part's number.
  size_t open_part(const std::string& name, FolderPart::Use use);

  /// Adds the weights under `keys` in part `number` to the model, unchanged except that `prefix` is
  /// prepended to their names.
  void take_model(size_t number, const std::vector<std::string>& keys,
                  const std::string& prefix = {});

  /// Adds one stored tensor to the model, unchanged, under `name`.
  void take_tensor(const std::string& name, Stored stored);

  /// Adds a model tensor that is assembled from `shares`, which must cover it exactly. Returns the
  /// tensor's index in `entries`.
  size_t add_tensor(const std::string& name, DType dtype, const Shape& shape,
                    std::span<const Share> shares);

  /// Computes the shares of a tensor that has too many shares to store.
  struct ShareFinder {
    /// Returns every share that overlaps a box, and perhaps others.
    std::function<std::vector<Share>(const Box&)> near;
    /// Returns the shares that the part with this number holds.
    std::function<std::vector<Share>(size_t)> in_part;
  };

  /// Like `add_tensor`, for a tensor whose shares are computed. The folder's entry for the tensor
  /// must not be used after the folder is destroyed.
  size_t add_partitioned_tensor(const std::string& name, const Shape& shape,
                                const ShareFinder& find_shares);

  /// Adds `name` as a second name for the model tensor with index `tensor`.
  void add_tie(const std::string& name, size_t tensor);

  /// Registers a further place that stores some of `tensor`, perhaps in another dtype. The average
  /// is written to that place, but the place is not read for averaging.
  void add_copy(size_t tensor, const Share& share);

  /// Marks a stored tensor as a mere placeholder, so that the folder gets no entry for it.
  void ignore(Stored stored) { value_sources_[stored.part][stored.entry].is_claimed = true; }

  /// Has a file copied to the output even though its name suggests stale weights.
  void keep_file(const std::string& name) { kept_.push_back(name); }

  /// Replaces a file that would be wrong for the output with `text`. If `text` is empty, the file
  /// is left out.
  void replace_file(const std::string& name, const std::string& text) { replaced_[name] = text; }

  /// Adds everything that the driver has not claimed: the side files, and the parts' remaining
  /// entries.
  void finish();

  [[nodiscard]] Scope scope() const { return scope_; }
  [[nodiscard]] const Checkpoint& part(size_t number) const { return *parts_[number].checkpoint; }
  [[nodiscard]] const Entry& entry(Stored stored) const {
    return part(stored.part).entries[stored.entry];
  }

  /// Returns the share for a whole stored tensor that starts at `origin` in the model tensor.
  [[nodiscard]] Share share_at(Stored stored, Shape origin = {}) const;

  [[nodiscard]] bool knows_its_model() const override { return true; }
  [[nodiscard]] bool stores_ties() const override { return part(0).stores_ties(); }
  [[nodiscard]] bool allows_new_shapes() const override;
  [[nodiscard]] Layout lay_out(const Changes& changes) const override;

 private:
  // Where the new value of a stored tensor comes from.
  struct ValueSource {
    bool is_claimed = false;
    // The folder's entry that equals the stored tensor.
    std::optional<size_t> entry;
    // Otherwise, the folder's entries of which the stored tensor holds shares.
    std::vector<std::pair<size_t, Share>> shares;
  };

  using ValueSources = std::vector<std::vector<ValueSource>>;  // For each entry of each part.

  // Caches each mean after its cast to a stored dtype. Tied tensors get the same cast, and so stay
  // tied.
  using Casts = std::map<std::pair<const Value*, DType>, ValuePtr>;

  [[nodiscard]] const Tensor& dense(Stored stored) const;
  [[nodiscard]] Piece piece_for(const Share& share, DType dtype, const Shape& shape) const;
  [[nodiscard]] std::vector<Piece> pieces_for(std::span<const Share> shares, DType dtype,
                                              const Shape& shape) const;
  void take_side_files();
  void take_leftovers(size_t number);
  void check_in_place() const;

  [[nodiscard]] bool has_narrow_copy_of_mean(const Changes& changes) const;
  void check_changes(const Changes& changes) const;
  [[nodiscard]] std::vector<ValuePtr> values_of(size_t number, const Changes& changes,
                                                Casts& casts) const;
  [[nodiscard]] ValuePtr join_shares(Stored stored, const ValueSource& source,
                                     const Changes& changes, Casts& casts) const;
  void add_to_layout(const FolderPart& part, Layout own, Layout& layout) const;

  Scope scope_;
  Opening opening_;
  std::vector<FolderPart> parts_;
  ValueSources value_sources_;  // Without the shares of `partitioned_`.
  std::vector<std::pair<size_t, ShareFinder>> partitioned_;  // Each with its index in `entries`.
  std::vector<std::string> kept_;
  std::map<std::string, std::string> replaced_;
  SideFiles others_;
  Diagnostics unread_;
  bool is_sharded_ = false;
};

/// Maps each name in the folder that matches `pattern` to the pattern's groups, parsed as numbers.
/// Groups that matched nothing are left out.
std::map<std::string, std::vector<uint64_t>> numbered_names(const Probe& probe,
                                                            const Pattern& pattern);

[[noreturn]] void fail_for_missing_rank(const std::filesystem::path& folder, uint64_t rank,
                                        const std::string& name);

/// Returns the metadata of a folder that stores none except ckavg's provenance record.
Metadata folder_metadata(const std::filesystem::path& folder, const Format& format);

}  // namespace ckavg
