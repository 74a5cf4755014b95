// Checkpoints as at::Tensor. Link ckavg::libtorch. docs/cpp-api.md has examples.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "ckavg/error.h"
#include "ckavg/options.h"

namespace torch::nn {
class Module;
}

namespace ckavg {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// The weights of a checkpoint in any format, on the CPU and in its order. Tied names share a
/// tensor. `keys` says where the weights are, as --key does.
StateDict load_state_dict(const std::filesystem::path& path,
                          const std::vector<std::string>& keys = {});

/// The weights that `average` would write, in the donor's order. Warnings are added to `warnings`
/// or, if that is null, raised as LibTorch's own.
StateDict average_checkpoints(const std::vector<std::filesystem::path>& paths,
                              const AverageOptions& options = {},
                              std::vector<std::string>* warnings = nullptr);

/// Writes {"model": an OrderedDict}, which Python's default torch.load accepts. The file appears
/// whole or not at all. A path that ends in .safetensors gets that format.
void save_state_dict(const StateDict& state, const std::filesystem::path& path);

/// A module's parameters and buffers, named and ordered as by Python's state_dict(). They are not
/// copies.
StateDict state_dict(const torch::nn::Module& module);

/// Copies `state` into a module. Unless names and shapes all match, it throws and changes nothing.
void load_into(torch::nn::Module& module, const StateDict& state);

/// The mean of live weights, with the bits that averaging their saved files would give. It holds
/// one sum for each tensor, on the CPU. It is not thread-safe.
class RunningAverage {
 public:
  RunningAverage();
  RunningAverage(RunningAverage&&) noexcept;
  RunningAverage& operator=(RunningAverage&&) noexcept;
  ~RunningAverage();

  /// The first call fixes the names, shapes and dtypes. A later one that differs throws, and
  /// changes nothing.
  void add(const StateDict& state);
  void add(const torch::nn::Module& module) { add(state_dict(module)); }

  [[nodiscard]] int64_t count() const { return count_; }

  /// New tensors on the CPU. Throws if nothing was added.
  [[nodiscard]] StateDict mean() const;

 private:
  class Sum;
  std::vector<Sum> sums_;
  int64_t count_ = 0;
};

}  // namespace ckavg
