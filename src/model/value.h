// The contents of an output tensor, as an expression over the inputs' tensors. The planner builds
// values, a format places them in its files, and the engine evaluates them one box at a time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "model/arithmetic.h"
#include "model/mixing.h"
#include "model/tensor.h"

namespace ckavg {

struct Value;
using ValuePtr = std::shared_ptr<const Value>;

/// The elements of one input tensor, unchanged. The value has that tensor's dtype and shape.
struct Copy {
  const Tensor* from;
};

/// A weighted sum of input tensors, rounded once to the value's dtype. Each element is computed
/// from the elements at the same index, so a tensor may be larger than the value but not smaller. A
/// tensor whose factor is 0 is not read, and a sum with nothing to read is all zeros.
struct Sum {
  std::vector<const Tensor*> from;
  std::shared_ptr<const Arithmetic> how;  ///< Has one factor for each tensor in `from`.
};

/// Boxes of other values, set side by side. All of those values have the joined value's dtype.
struct Join {
  /// A `box` of `value`, and its `place` in the joined value. The two have the same extent, unless
  /// the joined value is a vector: then the box is laid into the vector in row-major order.
  struct Block {
    Box place;
    ValuePtr value;
    Box box;
  };

  std::vector<Block> blocks;  ///< The places fill the shape exactly, and are in order in a vector.
};

/// One of the two matrices of a low-rank update, as a strided view of a row-major tensor. For an
/// expert, a row or column `i` and an index `k` along the rank, the factor's element is the
/// tensor's element number `offset + expert * expert_step + i * step + k * rank_step`.
struct Factor {
  const Tensor* from = nullptr;
  uint64_t offset = 0;
  uint64_t expert_step = 0;
  uint64_t step = 0;
  uint64_t rank_step = 0;
};

/// Adds `scale * left[row, k] * right[column, k]`, summed over k, to each element of a matrix.
struct Update {
  Factor left;
  Factor right;
  uint64_t rank = 0;
  double scale = 1;
};

/// A value plus low-rank updates, computed in float32. The first axis counts the rows, and the
/// other axes together count the columns.
struct LowRank {
  ValuePtr base;
  std::vector<Update> updates;
  bool has_experts = false;  ///< One more axis comes first, with a matrix for each expert.

  /// For DoRA. Each slice along `magnitude_axis` is scaled to the norm that this tensor holds for
  /// it.
  const Tensor* magnitudes = nullptr;
  size_t magnitude_axis = 0;
  std::shared_ptr<Measurement> measured;  ///< Null unless there are magnitudes.
};

/// Combines values by a method, in float32. With a base, the method applies to each input minus the
/// base, and its result is scaled and added to the base. As in a Sum, an operand may be larger than
/// the value. An input that is the same pointer as the base is not read.
struct Merge {
  Method method = Method::mean;
  ValuePtr base;  ///< Null for `slerp`, and may be null for `mean`.
  std::vector<ValuePtr> inputs;
  Mixing mixing;
  uint64_t key = 0;                       ///< Decides which elements DARE drops.
  std::shared_ptr<Measurement> measured;  ///< Null if the method needs no pass before writing.

  /// Whether input `i` can change the result.
  [[nodiscard]] bool reads(size_t i) const;
};

/// How a value is computed. To add an operation, give it a case here, in `for_each_read`, in
/// `Value::cast_to` and in the engine's `Evaluator`. None of those compiles while it lacks a case.
using Op = std::variant<Copy, Sum, Join, LowRank, Merge>;

/// One output tensor. Names that are tied in every input share one Value, which is how a format
/// knows to tie them.
struct Value {
  std::string name;  ///< For messages.
  DType dtype;
  Shape shape;
  Op op;

  bool allows_nan = false;   ///< The tensor is never initialised, so NaN in it gives no warning.
  bool is_variance = false;  ///< A negative element gives a warning.

  static ValuePtr copy_of(std::string name, const Tensor& tensor);
  static ValuePtr sum_of(std::string name, DType dtype, Shape shape, Sum sum);
  static ValuePtr joined(std::string name, DType dtype, Shape shape, Join join);

  /// `updated` and `merged` make values in float32, and give the operation a `measured` if it needs
  /// one.
  static ValuePtr updated(std::string name, LowRank low_rank);
  static ValuePtr merged(std::string name, Shape shape, Merge merge);

  static ValuePtr zeros(std::string name, DType dtype, Shape shape);

  /// Returns `value` in another dtype of the same family. A sum is still rounded only once.
  static ValuePtr cast_to(DType dtype, const ValuePtr& value);

  [[nodiscard]] uint64_t bytes() const { return volume(shape) * size_of(dtype); }
};

/// A box of a value, stored contiguously in the given axis order.
struct Elements {
  ValuePtr value;
  Box box;
  AxisOrder order;

  /// Returns all of `value`, in row-major order.
  static Elements whole(const ValuePtr& value);
};

/// What one block of a Join contributes to a box of the joined value.
struct Portion {
  Box place;  ///< Within the joined value.
  Elements elements;
};

/// Returns the portions that make up `wanted`, whose value is computed by `join`.
std::vector<Portion> portions_of(const Join& join, const Elements& wanted);

/// A box of an input tensor that the engine reads.
struct Read {
  const Tensor& tensor;
  const Box& box;
  const AxisOrder& order;

  /// The tensor's index in its Sum, which is usually the input's index. 0 for a Copy.
  size_t term;

  /// All the chunks of a value need this box, so the engine reads it once and keeps it.
  bool is_shared = false;
};

/// Calls `visit` for every read that evaluating `elements` makes. Reading ahead, checksums,
/// progress and the cost of a part all come from this one list.
void for_each_read(const Elements& elements, const std::function<void(const Read&)>& visit);

}  // namespace ckavg
