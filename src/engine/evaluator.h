#pragma once

#include <deque>
#include <string_view>

#include "engine/merger.h"
#include "engine/summer.h"
#include "model/value.h"

namespace ckavg {

/// Computes one chunk of a value at a time, by the value's Op. Each thread has its own Evaluator.
class Evaluator {
 public:
  Evaluator(const Kernels& kernels, FactorCache& factors, TensorReader& reader, Findings& findings)
      : reader_(reader),
        summer_(kernels, reader, findings),
        merger_(kernels, factors, reader, findings,
                [this](const Elements& operand) { return evaluate(operand); }) {}
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;
  ~Evaluator() = default;

  [[nodiscard]] Merger& merger() { return merger_; }

  /// Returns the bytes of `chunk`, valid until the next call to this Evaluator or to its reader.
  std::string_view evaluate(const Elements& chunk);

 private:
  std::string_view evaluate(const Copy& copy, const Elements& chunk);
  std::string_view evaluate(const Sum& sum, const Elements& chunk);
  std::string_view evaluate(const Join& join, const Elements& chunk);
  std::string_view evaluate(const LowRank& low_rank, const Elements& chunk);
  std::string_view evaluate(const Merge& merge, const Elements& chunk);

  TensorReader& reader_;
  Summer summer_;
  Merger merger_;
  std::deque<Buffer> join_buffers_;  // One for each level, since a Join's blocks may be Joins.
  size_t join_depth_ = 0;
};

}  // namespace ckavg
