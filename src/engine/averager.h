#pragma once

#include <array>
#include <deque>
#include <span>
#include <string_view>

#include "engine/findings.h"
#include "engine/floating_sum.h"
#include "engine/tensor_reader.h"
#include "model/arithmetic.h"
#include "model/layout.h"

namespace ckavg {

/// Computes one chunk of a value at a time. Inputs are read a few at a time into the same buffers,
/// so memory does not grow with their number. One thread uses each.
class Averager {
 public:
  Averager(const Arithmetic& arithmetic, const Kernels& kernels, TensorReader& reader,
           Findings& findings)
      : usual_(arithmetic),
        reader_(reader),
        findings_(findings),
        narrow_(kernels),
        wide_(kernels),
        bfloat16_(kernels.bfloat16) {}

  /// The bytes of `chunk`, valid until the next call.
  std::string_view compute(const Elements& chunk);

 private:
  std::string_view compute_joined(const Elements& chunk);
  template <typename Sum>
  void average_floating(const Elements& chunk, FloatingSum<Sum>& adder, std::span<char> out);
  /// False if a mean is NaN or out of range.
  template <typename Sum>
  bool sum_and_divide(const Elements& chunk, FloatingSum<Sum>& adder, std::span<Sum> sum,
                      std::span<char> out);
  bool average_bfloat16(const Elements& chunk, std::span<char> out);
  void recompute(const Elements& chunk, std::span<const size_t> suspects, std::span<char> out);
  void average_integers(const Elements& chunk, std::span<char> out);
  void check_sign(const Elements& chunk, std::span<const char> out);
  const char* read(const Elements& chunk, size_t input);

  const Arithmetic& usual_;
  Arithmetic own_;                          // For a value that has factors of its own.
  const Arithmetic* arithmetic_ = nullptr;  // Whichever of those two the present chunk has.
  TensorReader& reader_;
  Findings& findings_;
  FloatingSum<float> narrow_;
  FloatingSum<double> wide_;
  FloatingSum<float> bfloat16_;
  std::array<Buffer, 8> group_;
  Buffer sum_;
  Buffer terms_;
  Buffer out_;
  std::deque<Buffer> joined_;  // One for each join that is under way, since they may nest.
  size_t join_depth_ = 0;
};

}  // namespace ckavg
