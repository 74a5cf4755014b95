// What every format provides: its tensors by name, and a way to lay out a changed copy of itself.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/json.h"
#include "model/layout.h"
#include "model/tensor.h"

namespace ckavg {

enum class Format : uint8_t {
  torch,
  torch_legacy,
  safetensors,
  model_folder,
  tensorflow,
  distributed,
};

std::string_view name_of(Format format);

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
};

/// One tensor in a checkpoint.
struct Entry {
  std::string name;  ///< The whole path, such as "model.encoder.weight".
  std::variant<Tensor, Opaque> data;
  Role role = Role::weight;

  /// How much of `name` is the path of the mapping that holds it.
  size_t parent_size = 0;

  /// A key shorter than this does not select it. Thus the whole file's key passes over an
  /// optimizer, and the model's key over an object that merely sits in the model.
  size_t fence = 0;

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

/// What becomes of the donor's entries.
struct Changes {
  /// One for each entry: its new value, or null to keep it.
  std::span<const ValuePtr> values;
  std::vector<std::string> keys;
  bool drop_optimizer = false;
  std::optional<DType> cast;
  std::string provenance;  ///< JSON to store where the format has room.
  bool restart = false;    ///< Call a bundle "average-0" and zero its step, as THUMT does.
};

/// What a checkpoint says of itself.
struct Metadata {
  std::shared_ptr<const Json> state;  ///< Steps, metrics and settings, as its framework nests them.
  std::string provenance;             ///< JSON, if ckavg wrote it.
};

/// How much of a checkpoint the caller needs. A format may give more.
enum class Scope : uint8_t {
  metadata,
  weights,  ///< The entries too, but for an optimizer's.
  whole,    ///< Every entry, and `lay_out`.
};

class Checkpoint {
 public:
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  virtual ~Checkpoint() = default;

  std::filesystem::path path;
  Format format;
  std::vector<Entry> entries;
  Metadata metadata;
  std::vector<std::filesystem::path> files;  ///< All that an output must not replace.
  Diagnostics diagnostics;

  /// The tensors under `keys` or, with no keys, under those that hold the model.
  [[nodiscard]] virtual Weights weights(const std::vector<std::string>& keys) const;

  /// Whether two names can share their data. Where they cannot, a tied name is left out on saving.
  [[nodiscard]] virtual bool stores_ties() const { return true; }

  /// The layout refers to this checkpoint's tensors, and must not outlive it.
  [[nodiscard]] virtual Layout lay_out(const Changes& changes) const = 0;

 protected:
  Checkpoint(std::filesystem::path location, Format kind)
      : path(std::move(location)), format(kind) {}
};

using CheckpointPtr = std::shared_ptr<const Checkpoint>;

/// A tensor under its name in an output that holds the weights alone.
struct NamedValue {
  std::string name;
  ValuePtr value;
};

/// The weights with their new `values`, by entry, or copies where those are null or absent. An
/// opaque tensor cannot change format, which is an error.
std::vector<NamedValue> named_values(const Checkpoint& checkpoint, const Weights& weights,
                                     std::span<const ValuePtr> values = {});

}  // namespace ckavg
