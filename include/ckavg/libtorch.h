// Loads, averages and saves checkpoints as at::Tensor. Link with ckavg::libtorch. docs/cpp-api.md
// has examples.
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

/// Tensors by name, in insertion order, like the result of Python's state_dict().
using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// Loads the weights of a checkpoint in any format onto the CPU, in the checkpoint's order. Tied
/// names share one tensor. `keys` says where in the checkpoint the weights are, such as {"model"}.
/// If `keys` is empty, the place is detected.
StateDict load_state_dict(const std::filesystem::path& path,
                          const std::vector<std::string>& keys = {});

/// Returns the weights that `average` would write, and writes no file. The tensors are in the order
/// of the donor (see options.h). Warnings are appended to `warnings` or, if that pointer is null,
/// raised with TORCH_WARN.
StateDict average_checkpoints(const std::vector<std::filesystem::path>& paths,
                              const AverageOptions& options = {},
                              std::vector<std::string>* warnings = nullptr);

/// Writes `state` as {"model": an OrderedDict}, which Python's default torch.load accepts, or as
/// safetensors if `path` ends in .safetensors. The file appears whole or not at all.
void save_state_dict(const StateDict& state, const std::filesystem::path& path);

/// Returns a module's parameters and buffers, named and ordered as by Python's state_dict(). The
/// tensors share their memory with the module.
StateDict state_dict(const torch::nn::Module& module);

/// Copies `state` into a module's parameters and buffers. Throws, and changes nothing, unless all
/// the names and shapes match.
void load_into(torch::nn::Module& module, const StateDict& state);

/// Accumulates the mean of a model's weights in memory. The result is bit for bit what averaging
/// the saved checkpoints would produce. Holds one sum for each tensor, on the CPU. Not thread-safe.
class RunningAverage {
 public:
  RunningAverage();
  RunningAverage(RunningAverage&&) noexcept;
  RunningAverage& operator=(RunningAverage&&) noexcept;
  ~RunningAverage();

  /// Adds one set of weights to the mean. The first call fixes the names, shapes and dtypes. A
  /// later call with different ones throws, and changes nothing.
  void add(const StateDict& state);
  void add(const torch::nn::Module& module) { add(state_dict(module)); }

  /// Returns how many sets of weights have been added.
  [[nodiscard]] int64_t count() const { return count_; }

  /// Returns the mean so far, as new tensors on the CPU. Throws if nothing was added.
  [[nodiscard]] StateDict mean() const;

 private:
  class Sum;
  std::vector<Sum> sums_;
  int64_t count_ = 0;
};

}  // namespace ckavg
