// Groups an adapter's tensors by purpose. Understands the names that PEFT, diffusers,
// kohya's scripts and mlx-lm write.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frameworks/diffusers_lora.h"
#include "frameworks/lora.h"
#include "merge/whole_tensors.h"

namespace ckavg::merging {

/// The tensors that change one weight. Only the two factors are always there.
struct Module {
  std::string path;  ///< As the adapter spells it, without PEFT's "base_model.model.".
  const Entry* a = nullptr;
  const Entry* b = nullptr;
  const Entry* bias = nullptr;        ///< Added to the module's bias, times the scale.
  const Entry* magnitudes = nullptr;  ///< Only in a DoRA adapter.
  const Entry* alpha = nullptr;       ///< Only in kohya's format.

  bool is_embedding = false;  ///< Known from PEFT's names. Always false for mlx-lm.
  /// If set, `a` is [in, rank] and `b` is [rank, out]: both are transposed.
  bool is_of_mlx = false;

  /// Returns the path without the "base_layer" that each of PEFT's wrappers adds.
  [[nodiscard]] std::string plain_path() const;

  [[nodiscard]] uint64_t rank() const { return a->tensor()->shape()[is_of_mlx ? 1 : 0]; }
  [[nodiscard]] uint64_t outputs() const { return b->tensor()->shape()[is_of_mlx ? 1 : 0]; }
  [[nodiscard]] uint64_t inputs() const { return volume(a->tensor()->shape()) / rank(); }

  /// Return views of `a` with a row for each input feature, and of `b` with a row for each output
  /// feature.
  [[nodiscard]] Factor input_side() const;
  [[nodiscard]] Factor output_side() const;
};

/// One adapter's config and tensors: low-rank modules, whole tensors and trained token rows.
class AdapterFile {
 public:
  /// Throws for a kind of adapter that cannot be merged, and for factors that do not make a pair.
  /// `adapter` must outlive this object.
  explicit AdapterFile(const Source& adapter);

  /// Returns the multiplier for the product of a module's factors. The config's patterns are
  /// matched against `name`. Throws if `rank` differs from the rank in the config.
  [[nodiscard]] double scale_of(const Module& module, const std::string& name, uint64_t rank) const;

  /// Returns whether diffusers saved the adapter with no record of its scales.
  [[nodiscard]] bool has_default_scales() const;

  /// Returns whether the adapter trained its own copy of the module that holds the tensor `name`
  /// (PEFT's `modules_to_save`).
  [[nodiscard]] bool has_own_copy_of(const std::string& name) const;

  /// Returns whether the adapter was saved by a PEFT older than 0.`minor`.`patch`. Releases before
  /// 0.18 do not record their version, and count as version 0.
  [[nodiscard]] bool is_older_than(int64_t minor, int64_t patch = 0) const;

  const Source& source;
  Json config;  ///< Null if the adapter has none.
  std::vector<Module> modules;
  std::vector<Weights::Item> whole_tensors;   ///< Under the names that they have in a plain model.
  std::vector<Weights::Item> trained_tokens;  ///< Each named by the path of its embedding.

 private:
  void read_config();
  void read_diffusers_config();
  void sort_tensors();
  void check_module(const Module& module) const;
  void check_one_rank_for_each_component() const;

  std::filesystem::path config_file_;
  std::optional<lora::Config> scales_;
  std::optional<lora::DiffusersScales> diffusers_scales_;
};

}  // namespace ckavg::merging
