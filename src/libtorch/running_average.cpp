#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"
#include "engine/floating_sum.h"
#include "engine/wide_sum.h"
#include "libtorch/tensors.h"

namespace ckavg {
namespace {

constexpr size_t kChunk = 16384;

// The running sum of one floating-point tensor. When a sum overflows, the engine reads its inputs
// again, but in-memory weights are gone by then. So each chunk is checked as it is added, and an
// element that overflows continues in a WideSum.
template <typename Number>
class FloatingTotal {
 public:
  void add(const char* in, DType dtype, size_t count) {
    const bool first = sum_.empty();
    sum_.resize(count);
    FloatingSum<Number> adder(chosen_kernels());
    std::vector<Number> before;
    std::vector<Number> terms(std::min(count, kChunk));
    for (size_t start = 0; start < count; start += kChunk) {
      const auto chunk = std::span(sum_).subspan(start, std::min(kChunk, count - start));
      const char* elements = in + (start * size_of(dtype));
      before.assign(chunk.begin(), chunk.end());
      const Term<Number> term{elements, 1};
      adder.add(chunk, {&term, 1}, dtype, first);
      if (adder.divide(chunk, 1, FloatingSum<Number>::kDType,
                       reinterpret_cast<char*>(terms.data()))) {
        continue;
      }
      decode(dtype, elements, std::span(terms).first(chunk.size()));
      for (size_t i = 0; i < chunk.size(); ++i) {
        if (!std::isfinite(chunk[i])) {
          const auto [wide, is_new] = wide_.try_emplace(start + i);
          if (is_new) wide->second.add(before[i]);
          wide->second.add(terms[i]);
        }
      }
    }
  }

  void mean(int64_t count, DType dtype, char* out) const {
    FloatingSum<Number>(chosen_kernels()).divide(sum_, static_cast<double>(count), dtype, out);
    for (const auto& [index, total] : wide_) {
      const double quotient = total.over(static_cast<double>(count));
      const double value =
          std::isnan(quotient) ? std::numeric_limits<double>::quiet_NaN() : quotient;
      encode(dtype, std::span(&value, 1), out + (index * size_of(dtype)));
    }
  }

 private:
  std::vector<Number> sum_;
  std::map<size_t, WideSum> wide_;
};

}  // namespace

class RunningAverage::Sum {
 public:
  Sum(std::string name, const at::Tensor& first)
      : name_(std::move(name)),
        dtype_(dtype_of(name_, first)),
        model_(at::empty(first.sizes(), first.options().device(at::kMeta))) {
    if (family_of(dtype_) == Family::codes) {
      refuse(ErrorKind::unsupported, quote(name_), " holds ", name_of(dtype_),
             " codes, which have no mean");
    }
    if (family_of(dtype_) == Family::boolean) model_ = packed_on_cpu(first).clone();
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const at::Tensor& model() const { return model_; }

  void add(const at::Tensor& tensor) {
    const at::Tensor packed = packed_on_cpu(tensor);
    const auto* in = static_cast<const char*>(packed.const_data_ptr());
    const DType component = component_of(dtype_);
    const size_t count = packed.nbytes() / size_of(component);
    if (component == DType::float64) {
      wide_.add(in, component, count);
    } else if (family_of(component) == Family::real) {
      narrow_.add(in, component, count);
    } else if (family_of(component) == Family::integer) {
      std::vector<Int128> terms(count);
      decode(component, in, terms);
      integers_.resize(count);
      std::ranges::transform(integers_, terms, integers_.begin(), std::plus());
    }
  }

  [[nodiscard]] at::Tensor mean(int64_t count) const {
    if (family_of(dtype_) == Family::boolean) return model_.clone();
    at::Tensor result = at::empty(model_.sizes(), model_.options().device(at::kCPU));
    auto* out = static_cast<char*>(result.mutable_data_ptr());
    const DType component = component_of(dtype_);
    if (component == DType::float64) {
      wide_.mean(count, component, out);
    } else if (family_of(component) == Family::real) {
      narrow_.mean(count, component, out);
    } else {
      std::vector<Int128> means = integers_;
      for (Int128& element : means) element /= count;
      encode(component, std::span<const Int128>(means), out);
    }
    return result;
  }

 private:
  std::string name_;
  DType dtype_;

  // Has the tensor's shape and dtype. For booleans, also holds the first values added.
  at::Tensor model_;

  FloatingTotal<float> narrow_;
  FloatingTotal<double> wide_;
  std::vector<Int128> integers_;
};

RunningAverage::RunningAverage() = default;
RunningAverage::RunningAverage(RunningAverage&&) noexcept = default;
RunningAverage& RunningAverage::operator=(RunningAverage&&) noexcept = default;
RunningAverage::~RunningAverage() = default;

void RunningAverage::add(const StateDict& state) {
  if (count_ == 0) {
    sums_.clear();
    for (const auto& item : state) sums_.emplace_back(item.key(), item.value());
    if (sums_.empty()) {
      refuse(ErrorKind::selection, "the state dict is empty, so there is nothing to average");
    }
  }
  StateDict expected;
  for (const Sum& sum : sums_) expected.insert(sum.name(), sum.model());
  check_same_layout(expected, state);
  for (const Sum& sum : sums_) {
    const DType own = dtype_of(sum.name(), state[sum.name()]);
    if (to_scalar_type(own) != sum.model().scalar_type()) {
      refuse(ErrorKind::mismatch, quote(sum.name()), " is ", name_of(own),
             ", but had another dtype when it was first added");
    }
  }
  for (Sum& sum : sums_) sum.add(state[sum.name()]);
  ++count_;
}

StateDict RunningAverage::mean() const {
  if (count_ == 0) refuse(ErrorKind::usage, "nothing has been added, so there is no mean");
  StateDict state;
  for (const Sum& sum : sums_) state.insert(sum.name(), sum.mean(count_));
  return state;
}

}  // namespace ckavg
