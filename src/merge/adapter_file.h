// An adapter's tensors, sorted by what each is for, as PEFT, kohya's scripts and mlx-lm spell them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frameworks/lora.h"
#include "merge/whole_tensors.h"

namespace ckavg::merging {

/// The tensors that change one weight. Only the two factors are always there.
struct Module {
  std::string path;  ///< As the adapter spells it, without PEFT's "base_model.model.".
  const Entry* a = nullptr;
  const Entry* b = nullptr;
  const Entry* bias = nullptr;        ///< Is added to the module's bias, times the scale.
  const Entry* magnitudes = nullptr;  ///< DoRA's.
  const Entry* alpha = nullptr;       ///< kohya's.

  bool is_embedding = false;  ///< PEFT's names say so. mlx-lm's do not.
  bool is_of_mlx = false;  ///< Then `a` is [in, rank] and `b` is [rank, out]: both are transposed.

  /// The path without the "base_layer" that each of PEFT's wrappers adds.
  [[nodiscard]] std::string plain_path() const;

  [[nodiscard]] uint64_t rank() const { return a->tensor()->shape()[is_of_mlx ? 1 : 0]; }
  [[nodiscard]] uint64_t outputs() const { return b->tensor()->shape()[is_of_mlx ? 1 : 0]; }
  [[nodiscard]] uint64_t inputs() const { return volume(a->tensor()->shape()) / rank(); }

  /// The two factors with a row for each input, or for each output.
  [[nodiscard]] Factor input_side() const;
  [[nodiscard]] Factor output_side() const;
};

class AdapterFile {
 public:
  /// Throws for a kind of adapter that cannot be merged, and for factors that do not make a pair.
  /// `adapter` must outlive this object.
  explicit AdapterFile(const Source& adapter);

  /// What the product of a module's factors is multiplied by. `name` is what the config's patterns
  /// are matched against. Throws if `rank` is not the one that the config gives.
  [[nodiscard]] double scale_of(const Module& module, const std::string& name, uint64_t rank) const;

  /// Whether the adapter trained a copy of its own of the module that holds this tensor.
  [[nodiscard]] bool has_own_copy_of(const std::string& name) const;

  /// Whether a release of PEFT before this one saved the adapter. Those before 0.18 do not say
  /// which they are.
  [[nodiscard]] bool is_older_than(int64_t minor, int64_t patch = 0) const;

  const Source& source;
  Json config;  ///< Null if the adapter has none.
  std::vector<Module> modules;
  std::vector<Weights::Item> whole_tensors;   ///< Under the names that they have in a plain model.
  std::vector<Weights::Item> trained_tokens;  ///< Each under the path of its embedding.

 private:
  void read_config();
  void sort_tensors();
  void check_module(const Module& module) const;

  std::filesystem::path config_file_;
  std::optional<lora::Config> scales_;
};

}  // namespace ckavg::merging
