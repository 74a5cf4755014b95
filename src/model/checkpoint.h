// What every format provides: its tensors by name, and a way to lay out a changed copy of itself.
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

/// What the rest of ckavg needs to know of a format. Each driver has its own.
struct Format {
  std::string_view name;    ///< As `inspect` shows it.
  std::string_view suffix;  ///< Of an output in this format. Empty for a folder.

  /// Its users expect integers to be counters and tables, so by default they are not averaged.
  bool keeps_integers = false;

  /// It is named by its step and resumed from, so by default the donor is the newest input.
  bool donor_is_newest = false;

  /// One file records the checksums of another, so they cannot be written on different machines.
  bool has_linked_files = false;

  /// Its trainer's usual way of loading fails without the optimizer.
  bool loads_only_whole = false;

  /// It has a file for each rank, which no server loads.
  bool is_sharded = false;
};

/// A tensor that is not a plain array of numbers: sparse, quantised, a string. It can be compared
/// and carried over, but not averaged.
struct Opaque {
  std::string what;         ///< "a sparse tensor".
  std::string description;  ///< All that defines it, other than the parts.
  std::vector<Tensor> parts;
};

enum class Role : uint8_t {
  weight,
  optimizer,
  bookkeeping,  ///< Counters and serialised state, which always come from the donor.
  attribute,    ///< What a pickled module holds outside its state dict, such as a cache.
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
    size_t entry;
  };
  std::vector<std::string> keys;
  std::vector<Item> items;
};

/// A tensor under its name in an output that holds the weights alone.
struct NamedValue {
  std::string name;
  ValuePtr value;
};

/// What becomes of the donor's entries.
struct Changes {
  /// One for each entry: its new value, or null to keep it.
  std::span<const ValuePtr> values;
  std::vector<std::string> keys;
  bool drop_optimizer = false;
  std::optional<DType> cast;
  bool is_cast_implied = false;  ///< `cast` follows from `accumulates`, and not from --dtype.
  std::string provenance;        ///< JSON to store where the format has room.

  /// For a format that is named by its step: a name of the caller's, and a step of 0 to go with it.
  std::string restart_as;

  /// The output is a running average, so its floating tensors must keep the dtypes of their values.
  bool accumulates = false;

  /// The optimizers that only their structure shows. Their entries have the role of weights, and
  /// `drop_optimizer` leaves them out too.
  std::vector<std::string> optimizer_keys;

  /// If not empty, these are all the model's tensors, some of which the donor lacks. Only a writer
  /// of the weights alone can take them.
  std::span<const NamedValue> grown_model;

  /// Whether `drop_optimizer` leaves out the tensor or the file of this name, by `optimizer_keys`.
  [[nodiscard]] bool drops(std::string_view name) const;

  /// Whether the values give any of `entries` another dtype, or `cast` asks for one.
  [[nodiscard]] bool casts(std::span<const Entry> entries) const;

  /// The option to blame in a message if the format cannot change dtypes.
  [[nodiscard]] std::string_view cast_option() const {
    return is_cast_implied ? "--running, which keeps the average in float32," : "--dtype";
  }
};

/// What a checkpoint says of itself.
struct Metadata {
  std::shared_ptr<const Json> state;  ///< Steps, metrics and settings, as its framework nests them.
  std::string provenance;             ///< JSON, if ckavg wrote it.
  std::string_view format;
  bool has_room_for_provenance = true;
};

/// A file beside a folder's model that holds weights of its own, such as a second model.
struct SideFile {
  std::string key;  ///< Its name within the folder, which its tensors' names start with.

  /// A loader might take it for the model, so the output has it only if it was averaged.
  bool needs_averaging = false;
  /// It is needed only to go on training, so it is dropped with the optimizer.
  bool is_for_resuming = false;
};

/// How much of a checkpoint the caller needs. A format may give more.
enum class Scope : uint8_t {
  metadata,
  weights,  ///< The entries too, but for an optimizer's.
  whole,    ///< Every entry, and `lay_out`.
};

/// When a format that has data files by the hundred looks into them.
enum class Opening : uint8_t {
  eager,  ///< At once, so that all damage to their structure shows before any work.
  lazy,   ///< Each when its tensors are first read. For a caller that reads only a share.
};

class Checkpoint {
 public:
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  virtual ~Checkpoint() = default;

  std::filesystem::path path;
  const Format& format;
  std::vector<Entry> entries;
  Metadata metadata;
  std::vector<std::filesystem::path> files;  ///< All that an output must not replace.
  Diagnostics diagnostics;

  // A folder's.
  std::vector<SideFile> side_files;
  std::vector<std::string> inner_checkpoints;  ///< As when a run's folder holds its final model.
  uint64_t optimizer_file_bytes = 0;           ///< Those files are not opened.

  /// The folder whose config is copied into a weights-only output. Usually empty.
  std::filesystem::path config_folder;

  /// False if its tensors are the shares of ranks that cannot be put together.
  bool has_whole_tensors = true;

  /// Whether the format itself says which tensors are the model. Otherwise that is for a profile.
  [[nodiscard]] virtual bool knows_its_model() const { return false; }

  /// The tensors under `keys`, which may be empty if it knows its model.
  [[nodiscard]] virtual Weights weights(const std::vector<std::string>& keys) const;

  /// Whether two names can share their data. Where they cannot, a tied name is left out on saving.
  [[nodiscard]] virtual bool stores_ties() const { return true; }

  /// Whether `lay_out` accepts a value of another shape than its entry's.
  [[nodiscard]] virtual bool allows_new_shapes() const { return false; }

  /// The layout refers to this checkpoint's tensors, and must not outlive it.
  [[nodiscard]] virtual Layout lay_out(const Changes& changes) const = 0;

 protected:
  Checkpoint(std::filesystem::path location, const Format& kind)
      : path(std::move(location)), format(kind) {}
};

using CheckpointPtr = std::shared_ptr<const Checkpoint>;

/// The weights with their new `values`, by entry, or copies where those are null or absent. An
/// opaque tensor cannot change format, which is an error.
std::vector<NamedValue> named_values(const Checkpoint& checkpoint, const Weights& weights,
                                     std::span<const ValuePtr> values = {});

}  // namespace ckavg
