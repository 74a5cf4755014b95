// Evaluates random trees of operations with the engine, and compares each element with what a plain
// recursive evaluator gives.
//
// The inputs are small whole numbers and the weights are multiples of 1/8, so every result is exact
// in float32, and the evaluator rounds only once, to 16 bits. The rounding of sums is tested
// against LibTorch in tests/libtorch/property_test.cpp, and the methods that are never exact in
// tests/e2e.

#include <bit>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <ranges>

#include "base/overloaded.h"
#include "engine/engine.h"
#include "testing.h"

namespace ckavg::op_property {
namespace {

// To nearest even, with this many significant bits.
double rounded(double number, int bits) {
  int exponent = 0;
  const double fraction = std::frexp(number, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

uint16_t float16_bits(double number) {
  if (std::isnan(number)) return 0x7E00;
  if (number == 0) return 0;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  const uint32_t exponent = ((bits >> 23U) & 0xFFU) - 127 + 15;
  return static_cast<uint16_t>(((bits >> 16U) & 0x8000U) | (exponent << 10U) |
                               ((bits >> 13U) & 0x3FFU));
}

std::string encoded(DType dtype, double number) {
  std::string bytes;
  if (dtype == DType::float16 || dtype == DType::bfloat16)
    number = rounded(number, dtype == DType::float16 ? 11 : 8);
  const auto single = static_cast<float>(number);
  switch (dtype) {
    case DType::float64: put<double>(bytes, number); break;
    case DType::float32: put<float>(bytes, single); break;
    case DType::float16: put<uint16_t>(bytes, float16_bits(number)); break;
    case DType::bfloat16: put<uint16_t>(bytes, std::bit_cast<uint32_t>(single) >> 16U); break;
    default: put<int64_t>(bytes, static_cast<int64_t>(number));  // Little-endian, so it can be cut.
  }
  return bytes.substr(0, size_of(dtype));
}

// Calls `visit` with each index in the box. The last axis of `order` runs fastest.
void for_each_index(const Box& box, const AxisOrder& order,
                    const std::function<void(const Shape&)>& visit) {
  for (uint64_t position = 0; position < volume(box.extent); ++position) {
    Shape index = box.origin;
    uint64_t rest = position;
    for (const size_t axis : std::views::reverse(order)) {
      index[axis] += rest % box.extent[axis];
      rest /= box.extent[axis];
    }
    visit(index);
  }
}

bool holds(const Box& box, const Shape& index) {
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (index[axis] < box.origin[axis] || index[axis] >= box.origin[axis] + box.extent[axis])
      return false;
  }
  return true;
}

class Forest {
 public:
  explicit Forest(unsigned seed) : random_(seed), is_integer_(below(4) == 0) {}

  uint64_t below(uint64_t limit) { return random_() % limit; }

  DType any_dtype() {
    constexpr std::array kFloating = {DType::float64, DType::float32, DType::float16,
                                      DType::bfloat16};
    constexpr std::array kIntegers = {DType::int64, DType::int32, DType::int16, DType::int8};
    return (is_integer_ ? kIntegers : kFloating).at(below(4));
  }

  Shape any_shape() {
    Shape shape(below(4));
    for (uint64_t& size : shape) size = below(30) == 0 ? 0 : 1 + below(shape.size() == 1 ? 150 : 9);
    return shape;
  }

  AxisOrder any_order(size_t rank) {
    AxisOrder order = row_major(rank);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  // A box of this extent, and a somewhat larger shape that it lies in.
  std::pair<Box, Shape> with_margins(const Shape& extent) {
    Box box = Box::whole(extent);
    Shape shape = extent;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      box.origin[axis] = below(2);
      shape[axis] += box.origin[axis] + below(2);
    }
    return {box, shape};
  }

  ValuePtr grow(DType dtype, const Shape& shape, int depth) {
    const bool can_join = depth > 0 && !shape.empty() && volume(shape) > 0;
    if (can_join && below(4) > 0) {
      return Value::joined("join", dtype, shape,
                           shape.size() == 1 ? flat_join(dtype, shape.front(), depth)
                                             : tiled_join(dtype, shape, depth));
    }
    if (depth >= 0 && !is_integer_ && volume(shape) > 0 && below(3) == 0) {
      const bool is_matrix = shape.size() > 1 && below(2) == 0;
      return Value::cast_to(dtype,
                            is_matrix ? any_low_rank(shape, depth) : any_merge(shape, depth));
    }
    switch (below(8)) {
      case 0: return Value::copy_of("copy", input(dtype, shape));
      case 1: return Value::zeros("zeros", dtype, shape);
      case 2: return Value::cast_to(dtype, Value::copy_of("cast", input(any_dtype(), shape)));
      default: return Value::sum_of("sum", dtype, shape, any_sum(dtype, shape));
    }
  }

  // The scalar evaluator.
  [[nodiscard]] double element(const Value& value, const Shape& index) const {
    const auto of_copy = [&](const Copy& copy) { return numbers_.at(copy.from).at(index); };
    const auto of_sum = [&](const Sum& sum) {
      double total = 0;
      for (size_t i = 0; i < sum.from.size(); ++i) {
        if (sum.how->factors[i] != 0)
          total += sum.how->factors[i] * numbers_.at(sum.from[i]).at(index);
      }
      return is_integer_ ? std::trunc(total / sum.how->divisor) : total / sum.how->divisor;
    };
    const auto of_join = [&](const Join& join) {
      const Join::Block& block = *std::ranges::find_if(
          join.blocks, [&](const Join::Block& one) { return holds(one.place, index); });
      Shape inner = block.box.origin;
      uint64_t rest = index[0] - block.place.origin[0];
      for (size_t axis = inner.size(); axis-- > 0;) {
        inner[axis] += index.size() == 1 ? rest % block.box.extent[axis]
                                         : index[axis] - block.place.origin[axis];
        rest /= block.box.extent[axis];
      }
      return element(*block.value, inner);
    };
    const auto of_low_rank = [&](const LowRank& low_rank) {
      return updated(low_rank, value.shape, index);
    };
    const auto of_merge = [&](const Merge& merge) { return merged(merge, value.shape, index); };
    return std::visit(Overloaded{of_copy, of_sum, of_join, of_low_rank, of_merge}, value.op);
  }

 private:
  [[nodiscard]] double updated(const LowRank& low_rank, const Shape& shape,
                               const Shape& index) const {
    const size_t row_axis = low_rank.has_experts ? 1 : 0;
    uint64_t column = 0;
    for (size_t axis = row_axis + 1; axis < shape.size(); ++axis)
      column = (column * shape[axis]) + index[axis];
    const auto at = [&](const Factor& factor, uint64_t i, uint64_t k) {
      const uint64_t expert = low_rank.has_experts ? index[0] : 0;
      return numbers_.at(factor.from)
          .at({factor.offset + (expert * factor.expert_step) + (i * factor.step) +
               (k * factor.rank_step)});
    };
    double total = element(*low_rank.base, index);
    for (const auto& [left, right, rank, scale] : low_rank.updates) {
      for (uint64_t k = 0; k < rank; ++k)
        total += scale * at(left, index[row_axis], k) * at(right, column, k);
    }
    return total;
  }

  // Whether TIES keeps an element of an input's change: fewer than its share come before it.
  [[nodiscard]] bool is_kept(const Merge& merge, size_t input, const Shape& shape,
                             const Shape& index) const {
    std::map<Shape, double>& sizes = sizes_[{merge.measured.get(), input}];
    if (sizes.empty()) {
      for_each_index(Box::whole(shape), row_major(shape.size()), [&](const Shape& other) {
        sizes[other] = std::abs(element(*merge.inputs[input], other) - element(*merge.base, other));
      });
    }
    const double own = sizes.at(index);
    const auto before = std::ranges::count_if(sizes, [&](const auto& other) {
      return other.second > own || (other.second == own && other.first < index);
    });
    return static_cast<double>(before) <
           std::max(1.0,
                    std::floor(merge.mixing.densities[input] * static_cast<double>(volume(shape))));
  }

  [[nodiscard]] double merged(const Merge& merge, const Shape& shape, const Shape& index) const {
    const double base = merge.base ? element(*merge.base, index) : 0;
    std::vector<double> votes;
    for (size_t i = 0; i < merge.inputs.size(); ++i) {
      const double weight = merge.mixing.weights[i];
      if (weight != 0 && (merge.method != Method::ties || is_kept(merge, i, shape, index)))
        votes.push_back(weight * (element(*merge.inputs[i], index) - base));
    }
    const bool is_plus = std::reduce(votes.begin(), votes.end()) >= 0;
    if (merge.method == Method::ties)
      std::erase_if(votes, [&](double vote) { return (vote > 0) != is_plus; });
    return base + (merge.mixing.scale * std::reduce(votes.begin(), votes.end()));
  }

  // An operand is in float32, in which all these small numbers and their products are exact.
  ValuePtr any_operand(const Shape& shape, int depth) {
    return below(2) == 0 ? Value::copy_of("operand", input(any_dtype(), shape))
                         : grow(DType::float32, shape, depth > 0 ? 0 : -1);
  }

  // The axes of the expert, of the row and of the rank lie in the tensor in any order.
  Factor any_factor(const Shape& extent) {
    const Shape steps = packed_strides(extent, any_order(3));
    const uint64_t offset = below(3);
    return {&input(any_dtype(), {offset + volume(extent)}), offset, steps[0], steps[1], steps[2]};
  }

  ValuePtr any_low_rank(const Shape& shape, int depth) {
    LowRank low_rank{.base = any_operand(shape, depth),
                     .has_experts = shape.size() > 2 && below(2) == 0};
    const uint64_t experts = low_rank.has_experts ? shape[0] : 1;
    const uint64_t rows = shape[low_rank.has_experts ? 1 : 0];
    for (uint64_t count = 1 + below(2); count > 0; --count) {
      const uint64_t rank = 1 + below(3);
      low_rank.updates.push_back({any_factor({experts, rows, rank}),
                                  any_factor({experts, volume(shape) / experts / rows, rank}), rank,
                                  below(2) == 0 ? 0.5 : -1});
    }
    return Value::updated("low rank", std::move(low_rank));
  }

  ValuePtr any_merge(const Shape& shape, int depth) {
    Merge merge{.mixing = {.normalize = false}};
    if (below(4) > 0) {
      merge.base = any_operand(shape, depth);
      merge.method = below(2) == 0 ? Method::ties : Method::mean;
      merge.mixing.scale = below(2) == 0 ? 1 : -0.5;
    }
    for (uint64_t count = 1 + below(3); count > 0; --count) {
      const double weight =
          merge.mixing.weights.emplace_back(std::array{0.0, -1.0, 0.5, 1.0}.at(below(4)));
      merge.mixing.densities.push_back(static_cast<double>(1 + below(8)) / 8);
      merge.inputs.push_back(weight == 0 ? Value::copy_of("unread", input(any_dtype(), shape, true))
                                         : any_operand(shape, depth));
    }
    const ValuePtr value = Value::merged("merge", shape, std::move(merge));
    return values_.emplace_back(value);
  }

  // Cuts a box into pieces at random, by one straight cut after another.
  std::vector<Box> tiles(const Box& box, int cuts) {
    if (cuts == 0 || box.extent.empty()) return {box};
    const size_t axis = below(box.extent.size());
    if (box.extent[axis] < 2) return {box};
    Box first = box;
    Box second = box;
    first.extent[axis] = 1 + below(box.extent[axis] - 1);
    second.origin[axis] += first.extent[axis];
    second.extent[axis] -= first.extent[axis];
    std::vector<Box> all = tiles(first, cuts - 1);
    for (Box& tile : tiles(second, static_cast<int>(below(2)) * (cuts - 1)))
      all.push_back(std::move(tile));
    return all;
  }

  // A tensor that is stored in pieces, each with an offset, gaps and its own order of axes. A
  // poisoned one is all NaN if its dtype has that, and so spoils any sum that reads it.
  const Tensor& input(DType dtype, const Shape& shape, bool is_poisoned = false) {
    std::map<Shape, double> numbers;
    std::vector<Piece> pieces;
    for (const Box& box :
         tiles(Box::whole(shape), volume(shape) == 0 ? 0 : static_cast<int>(below(3)))) {
      const AxisOrder order = any_order(shape.size());
      const uint64_t gap = below(4) == 0 ? 1 : 0;
      const uint64_t offset = below(2) * size_of(dtype);
      std::string bytes(offset, '\x7F');
      for_each_index(box, order, [&](const Shape& index) {
        numbers[index] =
            is_poisoned && !is_integer_ ? std::nan("") : static_cast<double>(below(17)) - 8;
        bytes += encoded(dtype, numbers[index]) + std::string(gap * size_of(dtype), '\x7F');
      });
      Shape strides = packed_strides(box.extent, order);
      for (uint64_t& stride : strides) stride *= 1 + gap;
      const Record record{source_from_bytes("input", bytes), "w", 0, bytes.size(), Crc::crc32,
                          checksum(Crc::crc32, bytes)};
      pieces.push_back({std::make_shared<Record>(record), offset, box, strides});
    }
    const Tensor& tensor = tensors_.emplace_back("w", dtype, shape, std::move(pieces));
    numbers_[&tensor] = std::move(numbers);
    return tensor;
  }

  Arithmetic any_arithmetic() {
    switch (below(3)) {
      case 0: return Arithmetic::uniform(size_t{1} << below(5));
      case 1: {
        std::vector<double> eighths(1 + below(5));
        for (int i = 0; i < 8; ++i) ++eighths[below(eighths.size())];
        return Arithmetic::weighted(eighths, true);
      }
      default: {
        std::vector<double> factors(1 + below(4));
        for (double& factor : factors)
          factor = std::array{0.0, 0.0, -1.0, 0.5, 1.0, 2.0}.at(below(6));
        return Arithmetic::multipliers(factors);
      }
    }
  }

  Sum any_sum(DType dtype, const Shape& shape) {
    Arithmetic how = any_arithmetic();
    how.sum_in_float64 = below(4) == 0;
    const bool is_mixed = below(3) == 0;
    Sum sum;
    for (const double factor : how.factors) {
      Shape larger = shape;
      for (uint64_t& size : larger) size += below(6) == 0 ? 1U : 0U;
      sum.from.push_back(&input(is_mixed ? any_dtype() : dtype, larger, factor == 0));
    }
    sum.how = std::make_shared<Arithmetic>(std::move(how));
    return sum;
  }

  Join::Block block_at(const Box& place, const Shape& extent, DType dtype, int depth) {
    const auto [box, shape] = with_margins(extent);
    return {place, grow(dtype, shape, static_cast<int>(below(static_cast<uint64_t>(depth)))), box};
  }

  Join tiled_join(DType dtype, const Shape& shape, int depth) {
    Join join;
    for (const Box& place : tiles(Box::whole(shape), 2))
      join.blocks.push_back(block_at(place, place.extent, dtype, depth));
    return join;
  }

  // A vector whose blocks are vectors or matrices, as ZeRO's flat vectors are.
  Join flat_join(DType dtype, uint64_t size, int depth) {
    Join join;
    for (const Box& place : tiles(Box::whole({size}), 3)) {
      const uint64_t length = place.extent.front();
      const uint64_t rows = std::gcd(length, 1 + below(12));
      join.blocks.push_back(block_at(
          place, below(3) == 0 ? Shape{length} : Shape{rows, length / rows}, dtype, depth));
    }
    return join;
  }

  std::mt19937 random_;
  bool is_integer_;
  std::deque<Tensor> tensors_;
  std::map<const Tensor*, std::map<Shape, double>> numbers_;
  std::vector<ValuePtr> values_;  // So that no later merge has the address of an earlier one.
  mutable std::map<std::pair<const Measurement*, size_t>, std::map<Shape, double>> sizes_;
};

// A sum of zeros may be -0 or +0, and the two are the same number.
std::string without_negative_zeros(std::string bytes, DType dtype) {
  const std::string negative = std::string(size_of(dtype) - 1, '\0') + '\x80';
  for (size_t at = 0; family_of(dtype) == Family::real && at < bytes.size();
       at += negative.size()) {
    if (bytes.compare(at, negative.size(), negative) == 0) bytes[at + negative.size() - 1] = '\0';
  }
  return bytes;
}

TEST(OpProperty, TheEngineAgreesWithAScalarEvaluator) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Forest forest(seed);
    const DType dtype = forest.any_dtype();
    // Several values share one file, so that each thread's buffers carry over from one to the next.
    OutputFile file;
    std::string expected;
    for (int i = 0; i < 3; ++i) {
      const auto [box, shape] = forest.with_margins(forest.any_shape());
      const ValuePtr tree =
          forest.grow(forest.below(4) == 0 ? forest.any_dtype() : dtype, shape, 3);
      const Elements elements = {Value::cast_to(dtype, tree), box, forest.any_order(shape.size())};
      file.ranges.push_back({expected.size(), elements});
      for_each_index(box, elements.order, [&](const Shape& index) {
        expected += encoded(dtype, forest.element(*tree, index));
      });
    }
    file.size = expected.size();

    Layout layout = Layout::single(std::move(file));
    std::vector<char> bytes;
    std::pair<uint64_t, uint64_t> progress;
    const RunOptions options = {
        .threads = static_cast<unsigned>(1 + forest.below(4)),
        .progress = [&](uint64_t done, uint64_t total) { progress = {done, total}; }};
    const Pacing pacing = {16 + forest.below(uint64_t{8} << forest.below(9)), forest.below(2) == 0};
    const Diagnostics warnings = run_engine(
        layout, [&](const OutputFile& output) { return memory_sink(bytes, output.size); }, options,
        pacing);

    ASSERT_EQ(without_negative_zeros({bytes.begin(), bytes.end()}, dtype),
              without_negative_zeros(expected, dtype));
    EXPECT_TRUE(warnings.empty()) << warnings.begin()->message;
    EXPECT_EQ(progress.first, progress.second) << "the chunks' reads are not those of the whole";
  }
}

}  // namespace
}  // namespace ckavg::op_property
