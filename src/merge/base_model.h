// The model that the inputs of a merge are changes to, as a list of *places*. A place is one tensor
// of the output. Each input's tensors must find their places, whatever those are called in the
// input.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg::merging {

struct Place {
  std::string name;
  std::optional<size_t> entry;  ///< Empty if the base's files lack the tensor.
  ValuePtr value;               ///< The base's. Null if it has none that a change could start from.
};

/// One input as a whole model: its tensors by place, where it does not just have the base's.
using Variant = std::map<size_t, ValuePtr>;

/// The places of an embedding and of a head that are one matrix in the base.
struct Tie {
  size_t embedding;
  size_t head;  ///< Its name is empty until some input or the config shows that there is a head.
};

/// The tensors that a loader reads from a checkpoint, or those under `keys`.
Weights weights_to_merge(const Checkpoint& checkpoint, const std::vector<std::string>& keys);

class BaseModel {
 public:
  /// `own` are the tensors of `base` to merge into. Throws if `base` is quantised, or is an
  /// adapter. `base` must outlive this object.
  BaseModel(const Checkpoint& base, Weights own);

  /// The place that a name stands for, if any. Throws if the name could stand for several.
  std::optional<size_t> find(const std::string& name);

  /// The same for the weight of a module under kohya's spelling, such as
  /// "lora_unet_mid_block_to_q".
  std::optional<size_t> find_flattened(const std::string& module);

  /// Makes a place for a tensor that the base lacks, or has only in a shape that no longer serves.
  size_t add(const std::string& name);

  /// A copy of an input's tensor. Tied tensors get one value, and so stay tied.
  ValuePtr copy_of(const std::string& name, const Tensor& tensor);

  [[nodiscard]] ValuePtr value_in(const Variant& variant, size_t place) const;

  /// What the inputs put before all the base's names, as GPT-2 with a head does "transformer.".
  [[nodiscard]] std::string missing_prefix() const;

  const Checkpoint& checkpoint;
  Weights weights;
  std::filesystem::path config_file;
  Json config;  ///< Null if the base has none.
  std::vector<Place> places;
  std::optional<Tie> tie;

 private:
  using Index = std::unordered_multimap<std::string, size_t>;

  void find_tie();
  void index_canonical_names();
  [[nodiscard]] std::optional<size_t> only_one(const Index& index, const std::string& key,
                                               const std::string& name) const;
  std::optional<size_t> find_respelled(const std::string& name);
  void note_prefix(const std::string& name, size_t place);

  std::unordered_map<std::string, ValuePtr> copies_;  // By identity.
  Index by_name_;
  Index by_canonical_name_;  // This and the next are filled when they are first needed.
  Index by_flat_name_;
  std::map<std::string, size_t> first_parts_;  // How many canonical names start with each.

  std::set<std::string> prefixes_;  // What each input's name had before its place's name.
};

}  // namespace ckavg::merging
