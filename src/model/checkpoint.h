// The interface that every checkpoint format implements: tensors by name, and a way to lay out a
// modified copy. The "donor" is the input that an output is a modified copy of.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/json.h"
#include "model/layout.h"
#include "model/tensor.h"
#include "model/tensor_path.h"

namespace ckavg {

/// The properties of a file format that the rest of ckavg needs. Each driver defines one.
struct Format {
  std::string_view name;    ///< As `inspect` shows it.
  std::string_view suffix;  ///< The suffix of an output in this format. Empty for a folder.

  /// The format's users expect integer tensors to be counters and tables, so by default integers
  /// are not averaged.
  bool keeps_integers = false;

  /// Checkpoints are named by their step and are resumed from, so by default the donor is the
  /// newest input.
  bool donor_is_newest = false;

  /// One file records the checksums of another, so the files cannot be written on different
  /// machines.
  bool has_linked_files = false;

  /// The trainer's usual loader fails if the optimizer's state is missing.
  bool loads_only_whole = false;

  /// A checkpoint has a file for each rank, which no inference server can load.
  bool is_sharded = false;
};

/// A tensor that is not a plain array of numbers: sparse, quantised, or a string. Such a tensor can
/// be compared and copied, but not averaged.
struct Opaque {
  std::string what;           ///< For messages, such as "a sparse tensor".
  std::string description;    ///< Everything that defines the tensor, other than `parts`.
  std::vector<Tensor> parts;  ///< The dense tensors that hold the data.
};

enum class Role : uint8_t {
  weight,
  optimizer,
  bookkeeping,  ///< Counters and serialised state, which always come from the donor.
  attribute,    ///< A pickled module's tensor outside its state dict, such as a cache.
};

/// One tensor in a checkpoint.
struct Entry {
  std::string name;  ///< The whole path, such as "model.encoder.weight".
  std::variant<Tensor, Opaque> data;
  Role role = Role::weight;
  TensorPath path;

  [[nodiscard]] bool is_under(std::string_view key) const {
    return ckavg::is_under(key, name, path);
  }
  [[nodiscard]] std::string key() const { return key_of(name, path); }
  [[nodiscard]] bool is_in_side_file() const {
    return !path.empty() && path.front().kind >= Segment::Kind::file;
  }
  [[nodiscard]] const Tensor* tensor() const { return std::get_if<Tensor>(&data); }
  [[nodiscard]] std::span<const Tensor> parts() const;
  [[nodiscard]] uint64_t bytes() const;
};

/// The tensors to average, under the names by which the inputs are matched.
struct Weights {
  struct Item {
    std::string name;
    size_t entry;  ///< An index into Checkpoint::entries.
  };
  std::vector<std::string> keys;
  std::vector<Item> items;
};

/// A tensor and its name, for an output that holds the weights alone.
struct NamedValue {
  std::string name;
  ValuePtr value;
};

/// How the output differs from the donor. The argument of Checkpoint::lay_out.
struct Changes {
  /// For each of the donor's entries: the new value, or null to keep the entry.
  std::span<const ValuePtr> values;
  std::vector<std::string> keys;
  bool drop_optimizer = false;
  std::optional<DType> cast;
  bool is_cast_implied = false;  ///< `cast` follows from `accumulates`, and not from --dtype.
  std::string provenance;        ///< JSON to store where the format has room.

  /// For a format whose checkpoints are named by step. If set, the output gets this name, and its
  /// stored step is reset to 0.
  std::string restart_as;

  /// The output is a running average, so its floating tensors must keep the dtypes of their values.
  bool accumulates = false;

  /// The keys of optimizer state that was recognised by its structure and not by its name. Those
  /// entries have Role::weight, but `drop_optimizer` drops them too.
  std::vector<std::string> optimizer_keys;

  /// If not empty, all of the model's tensors, including some that the donor lacks. Only a
  /// weights-only writer supports this.
  std::span<const NamedValue> grown_model;

  /// Returns whether `drop_optimizer` drops the tensor or file `name` because of `optimizer_keys`.
  [[nodiscard]] bool drops(std::string_view name) const;

  /// Returns whether `cast` is set, or any value's dtype differs from that of its entry.
  [[nodiscard]] bool casts(std::span<const Entry> entries) const;

  /// Returns the option to name in an error if the format cannot change dtypes.
  [[nodiscard]] std::string_view cast_option() const {
    return is_cast_implied ? "--running, which keeps the average in float32," : "--dtype";
  }
};

/// What a checkpoint stores besides tensors.
struct Metadata {
  std::shared_ptr<const Json> state;  ///< Steps, metrics and settings, as its framework nests them.
  std::string provenance;  ///< JSON that lists the inputs, if ckavg wrote the checkpoint.
  std::string_view format;
  bool has_room_for_provenance = true;
};

/// A file beside a folder's model that holds weights of its own, such as a second model.
struct SideFile {
  std::string key;  ///< The file's name within the folder, and the prefix of its tensors' names.

  /// A loader might mistake this file for the model, so the output has the file only if it was
  /// averaged.
  bool needs_averaging = false;
  /// The file is needed only to resume training, so it is dropped with the optimizer.
  bool is_for_resuming = false;
};

/// How much of a checkpoint the caller needs. A format may load more.
enum class Scope : uint8_t {
  metadata,  ///< Only `Checkpoint::metadata`.
  weights,   ///< Also the entries, except the optimizer's.
  whole,     ///< Every entry, and `lay_out`.
};

/// When to open the data files, in a format that may have hundreds.
enum class Opening : uint8_t {
  eager,  ///< At once, so that structural damage is found before any work.
  lazy,   ///< When a file's tensors are first read. For a caller that reads only some.
};

/// An opened checkpoint: the names, dtypes and locations of its tensors, but not their data. Each
/// format has a subclass.
class Checkpoint {
 public:
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  virtual ~Checkpoint() = default;

  std::filesystem::path path;
  const Format& format;
  std::vector<Entry> entries;
  Metadata metadata;
  std::vector<std::filesystem::path> files;  ///< The files that an output must not replace.
  Diagnostics diagnostics;

  // These three fields apply only to folders.
  std::vector<SideFile> side_files;

  /// Nested checkpoints, as when a run's folder also holds the final model.
  std::vector<std::string> inner_checkpoints;

  uint64_t optimizer_file_bytes = 0;  ///< The total size of optimizer files that are not opened.

  /// The folder whose config is copied into a weights-only output. Usually empty.
  std::filesystem::path config_folder;

  /// False if the tensors are per-rank shards that ckavg cannot reassemble.
  bool has_whole_tensors = true;

  /// Returns whether the format itself says which tensors are the model. Otherwise the trainer's
  /// profile (see frameworks/) decides.
  [[nodiscard]] virtual bool knows_its_model() const { return false; }

  /// Returns the tensors under `keys`. `keys` may be empty if `knows_its_model()`.
  [[nodiscard]] virtual Weights weights(const std::vector<std::string>& keys) const;

  /// Returns whether two names can share their data. If not, trainers save only one of the tied
  /// names.
  [[nodiscard]] virtual bool stores_ties() const { return true; }

  /// Whether `lay_out` accepts a value of another shape than its entry's.
  [[nodiscard]] virtual bool allows_new_shapes() const { return false; }

  /// Returns the layout of a copy of this checkpoint with `changes` applied. The layout refers to
  /// this checkpoint's tensors, and must not outlive the checkpoint.
  [[nodiscard]] virtual Layout lay_out(const Changes& changes) const = 0;

 protected:
  Checkpoint(std::filesystem::path location, const Format& kind)
      : path(std::move(location)), format(kind) {}
};

using CheckpointPtr = std::shared_ptr<const Checkpoint>;

/// Pairs each name in `weights` with its new value from `values`, which is indexed by entry. Where
/// the value is null or absent, the checkpoint's tensor is copied. Throws for an Opaque tensor,
/// which cannot be converted to another format.
std::vector<NamedValue> named_values(const Checkpoint& checkpoint, const Weights& weights,
                                     std::span<const ValuePtr> values = {});

}  // namespace ckavg
