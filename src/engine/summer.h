#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/findings.h"
#include "engine/floating_sum.h"
#include "engine/tensor_reader.h"
#include "model/value.h"

namespace ckavg {

/// Computes one chunk of a Sum at a time. The terms are read a few at a time into the same buffers,
/// so memory does not grow with the number of terms. Each thread has its own Summer.
class Summer {
 public:
  /// A box of a value whose Op is `sum`.
  struct Chunk {
    const Value& value;
    const Sum& sum;
    const Box& box;
    const AxisOrder& order;

    /// Returns the number of real numbers in the box. A complex element counts as two.
    [[nodiscard]] size_t components() const;
  };

  Summer(const Kernels& kernels, TensorReader& reader, Findings& findings)
      : reader_(reader),
        findings_(findings),
        narrow_(kernels),
        wide_(kernels),
        bfloat16_(kernels.bfloat16) {}

  /// Returns the bytes of `chunk`, valid until the next call.
  std::string_view compute(const Chunk& chunk);

 private:
  // Storing the totals costs time, and they are needed only to find elements that went wrong.
  enum class Keeps : uint8_t { only_means, totals };

  template <typename Number>
  void sum_floating(const Chunk& chunk, FloatingSum<Number>& adder, std::span<char> out);
  template <typename Number>
  bool sum_and_divide(const Chunk& chunk, FloatingSum<Number>& adder, std::span<Number> totals,
                      std::span<char> out, Keeps keeps);
  template <typename Number>
  bool add_group(const Chunk& chunk, std::span<const size_t> terms, FloatingSum<Number>& adder,
                 std::span<Number> totals, bool is_first, Byproducts<Number> also);
  template <typename Number>
  std::vector<Term<Number>> read_group(const Chunk& chunk, std::span<const size_t> terms,
                                       const Verifier::Claim& joint);
  Verifier::Claim claim(const Chunk& chunk, std::span<const size_t> terms);
  bool try_bfloat16_kernels(const Chunk& chunk, std::span<char> out);
  void recompute(const Chunk& chunk, std::span<const size_t> suspects, std::span<char> out);
  void sum_integers(const Chunk& chunk, std::span<char> out);
  void check_sign(const Chunk& chunk, std::span<const char> out);
  const char* read(const Chunk& chunk, size_t term);

  TensorReader& reader_;
  Findings& findings_;
  FloatingSum<float> narrow_;
  FloatingSum<double> wide_;
  FloatingSum<float> bfloat16_;
  std::array<Buffer, 10> group_;
  std::vector<RecordPart> parts_;  // Of each term of a group, as `claim` found them.
  std::vector<size_t> included_;   // The terms whose factor is not 0.
  Buffer overlay_;
  Buffer totals_;
  Buffer terms_;
  Buffer out_;
};

}  // namespace ckavg
