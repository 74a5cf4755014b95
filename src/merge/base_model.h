// The base model of a merge, as a list of *places*. A place is one tensor of the output. Each
// tensor of an input is mapped to a place, even if the input names the tensor differently.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "merge/place.h"
#include "merge/token_places.h"

namespace ckavg::merging {

/// The places of an embedding and of a head that are one matrix in the base.
struct Tie {
  size_t embedding;
  /// This place's name is empty until an input or the config shows that there is a head.
  size_t head;
};

/// The places of the two names for a head's bias, such as "cls.predictions.bias" and
/// "cls.predictions.decoder.bias". The head computes with the inner bias, which the files may omit.
struct BiasTie {
  size_t outer;
  size_t inner;
};

/// Returns the tensors under `keys` or, if `keys` is empty, the tensors that a loader reads from
/// the checkpoint.
Weights weights_to_merge(const Checkpoint& checkpoint, const std::vector<std::string>& keys);

class BaseModel {
 public:
  /// `own` are the tensors of `base` to merge into. Throws if `base` is quantised, or is an
  /// adapter. `base` must outlive this object.
  BaseModel(const Checkpoint& base, Weights own);

  /// Returns the index of the place that an input's tensor name refers to, if any. Throws if the
  /// name is ambiguous.
  std::optional<size_t> find(const std::string& name);

  /// Like `find`, for the weight of a module in kohya's spelling, such as
  /// "lora_unet_mid_block_to_q".
  std::optional<size_t> find_flattened(const std::string& module);

  /// Returns a place with no base value, for a tensor that the base lacks or has in an unusable
  /// shape, such as a head for other labels.
  size_t add(const std::string& name);

  /// Returns a Copy of an input's tensor. Tied tensors get one value, and so stay tied.
  ValuePtr copy_of(const std::string& name, const Tensor& tensor);

  /// Returns the base's entry for `place`, or null if the base's files lack the tensor.
  [[nodiscard]] const Entry* entry_at(size_t place) const;

  /// Returns the variant's value at `place`, or the base's value if the variant has none.
  [[nodiscard]] ValuePtr value_in(const Variant& variant, size_t place) const;

  /// Returns the prefix that the inputs add to all the base's names, or an empty string. For
  /// example, GPT-2 with a head adds "transformer.".
  [[nodiscard]] std::string missing_prefix() const;

  const Checkpoint& checkpoint;
  Weights weights;
  std::filesystem::path config_file;
  Json config;  ///< Null if the base has none.
  std::vector<Place> places;
  TokenPlaces tokens;
  std::optional<Tie> tie;
  std::optional<BiasTie> bias_tie;

 private:
  using Index = std::unordered_multimap<std::string, size_t>;

  void join_copies_of_shared_table();
  void find_tie();
  void find_bias_tie();
  void index_canonical_names();
  [[nodiscard]] std::optional<size_t> only_one(const Index& index, const std::string& key,
                                               const std::string& name) const;
  std::optional<size_t> find_respelled(const std::string& name);
  void note_prefix(const std::string& name, size_t place);

  std::unordered_map<std::string, ValuePtr> copies_;  // By tensor identity.
  Index by_name_;
  Index by_canonical_name_;  // This index and the next are filled on first use.
  Index by_flat_name_;
  std::map<std::string, size_t> first_parts_;  // Counts of canonical names, by first segment.

  // The prefixes that the inputs' names add to their places' names.
  std::set<std::string> prefixes_;
};

}  // namespace ckavg::merging
