// Streams averaged weights to the caller, with no file in between and no need for LibTorch.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

/// Describes one tensor of the average.
struct WeightInfo {
  std::string name;   ///< As in the model's state dict, such as "encoder.weight".
  std::string dtype;  ///< PyTorch's name for the dtype, such as "bfloat16".
  std::vector<uint64_t> shape;
  uint64_t bytes = 0;

  /// Set if this name is tied to an earlier one, as a language model's head may be to its
  /// embedding. It is that tensor's index. The bytes are sent only for the earlier tensor.
  std::optional<size_t> tied_to;
};

/// Receives the weights from `read_weights`. Calls never overlap, but `write` is called on ckavg's
/// worker threads. An exception from either function stops the work and is passed to the caller.
class WeightSink {
 public:
  WeightSink() = default;
  WeightSink(const WeightSink&) = delete;
  WeightSink& operator=(const WeightSink&) = delete;
  virtual ~WeightSink() = default;

  /// Called once before any `write`, with all the tensors in the donor's order.
  virtual void begin(const std::vector<WeightInfo>& tensors) = 0;

  /// Delivers some bytes of the tensor with this index, in row-major order and starting at byte
  /// `offset`. Tensors arrive one after another, each from its first byte to its last. `bytes` is
  /// valid only during the call.
  virtual void write(size_t tensor, uint64_t offset, std::string_view bytes) = 0;
};

/// Sends `sink` the weights that `average` would write to a safetensors file. Memory use does not
/// depend on the size of the model. A damaged input may be detected only after some of its bytes
/// have been sent, so the weights can be trusted only once this function has returned.
///
/// The result has no `output`. `options.part` and `options.dry_run` are errors.
AverageResult read_weights(const std::vector<std::filesystem::path>& inputs, WeightSink& sink,
                           const AverageOptions& options = {});

}  // namespace ckavg
