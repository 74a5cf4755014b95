// The contents of an output tensor, as an expression over the inputs' tensors. The planner builds
// values, a format places them in its files, and the engine evaluates them one box at a time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "model/arithmetic.h"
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

/// How a value is computed. To add an operation, give it a case here, in `for_each_read`, in
/// `Value::cast_to` and in the engine's `Evaluator`. None of those compiles while it lacks a case.
using Op = std::variant<Copy, Sum, Join>;

/// Names that are tied in every input share one Value, which is how a format knows to tie them.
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
  static ValuePtr zeros(std::string name, DType dtype, Shape shape);

  /// The same value in another dtype of the same family. A sum is still rounded only once.
  static ValuePtr cast_to(DType dtype, const ValuePtr& value);

  [[nodiscard]] uint64_t bytes() const { return volume(shape) * size_of(dtype); }
};

/// A box of a value, packed in the given order.
struct Elements {
  ValuePtr value;
  Box box;
  AxisOrder order;

  /// All of a value in row-major order.
  static Elements whole(const ValuePtr& value);
};

/// What one block of a Join contributes to a box of the joined value.
struct Portion {
  Box place;  ///< Within the joined value.
  Elements elements;
};

/// The portions that make up `wanted`, whose value is computed by `join`.
std::vector<Portion> portions_of(const Join& join, const Elements& wanted);

/// A box of an input tensor that the engine reads.
struct Read {
  const Tensor& tensor;
  const Box& box;
  const AxisOrder& order;
  size_t term;  ///< The tensor's position in its Sum, which is usually its input's. 0 for a Copy.
};

/// Calls `visit` for every read that evaluating `elements` makes. Reading ahead, checksums,
/// progress and the cost of a part all come from this one list.
void for_each_read(const Elements& elements, const std::function<void(const Read&)>& visit);

}  // namespace ckavg
