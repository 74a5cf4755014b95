// Random checkpoints, against LibTorch's own arithmetic, writer and reader.

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <random>

#include "ckavg/libtorch.h"
#include "commands/average/job.h"
#include "engine/kernels.h"
#include "same_bits.h"
#include "testing.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// LibTorch's writer keeps strides and ties, where ours packs each tensor.
fs::path pickle_save(const StateDict& state, const fs::path& path) {
  c10::Dict<std::string, at::Tensor> dict;
  for (const auto& item : state) dict.insert(item.key(), item.value());
  const std::vector<char> bytes = torch::jit::pickle_save(dict);
  std::ofstream(path).write(bytes.data(), std::ssize(bytes));
  return path;
}

class RandomCase {
 public:
  explicit RandomCase(unsigned seed) : random_(seed) {
    at::manual_seed(seed);
    states.resize(1 + below(below(4) == 0 ? 12 : 5));
    const std::array types = {at::kDouble, at::kFloat, at::kHalf,  at::kBFloat16,
                              at::kLong,   at::kInt,   at::kShort, at::kChar};
    for (size_t number = 0; number < 4; ++number) {
      const at::ScalarType type = types.at(below(types.size()));
      std::vector<int64_t> shape(below(5));
      for (int64_t& size : shape) size = static_cast<int64_t>(below(24));
      for (StateDict& state : states) {
        const at::Tensor tensor = scrambled(shape, type);
        state.insert("w" + std::to_string(number), tensor);
        state.insert("twin" + std::to_string(number),
                     below(4) > 0 ? tensor : scrambled(shape, type));
      }
    }
    for (size_t i = 0; i < states.size(); ++i) weights.push_back(static_cast<double>(1 + below(8)));
  }

  [[nodiscard]] at::Tensor mean(const std::string& name, bool weighted) const {
    const at::Tensor& first = states.front()[name];
    const at::ScalarType wide = !first.is_floating_point()           ? at::kLong
                                : first.scalar_type() == at::kDouble ? at::kDouble
                                                                     : at::kFloat;
    weighted = weighted && std::ranges::count(weights, weights.front()) < std::ssize(weights);
    const double total = weighted ? std::accumulate(weights.begin(), weights.end(), 0.0)
                                  : static_cast<double>(states.size());
    at::Tensor sum;
    for (size_t i = 0; i < states.size(); ++i) {
      at::Tensor term = states[i][name].to(wide);
      if (weighted) {
        term = wide == at::kLong ? term * static_cast<int64_t>(weights[i])
                                 : term * (weights[i] / total);
      }
      sum = i == 0 ? term : sum + term;
    }
    if (wide == at::kLong) {
      return sum.div(static_cast<int64_t>(total), "trunc").to(first.scalar_type());
    }
    return (weighted ? sum : sum / total).to(first.scalar_type());
  }

  [[nodiscard]] std::vector<fs::path> save_in(const ScratchFolder& folder) const {
    std::vector<fs::path> paths;
    for (const StateDict& state : states) {
      paths.push_back(pickle_save(state, folder / std::to_string(paths.size())));
    }
    return paths;
  }

  size_t below(size_t limit) { return random_() % limit; }

  std::vector<StateDict> states;
  std::vector<double> weights;

 private:
  // A view with its axes in a random order, and perhaps an offset and gaps.
  at::Tensor scrambled(const std::vector<int64_t>& shape, at::ScalarType type) {
    std::vector<int64_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    std::vector<int64_t> strides(shape.size());
    int64_t size = 1;
    for (const int64_t axis : order) {
      strides[static_cast<size_t>(axis)] = size * (below(5) == 0 ? 2 : 1);
      size = strides[static_cast<size_t>(axis)] *
             std::max<int64_t>(shape[static_cast<size_t>(axis)], 1);
    }
    const auto offset = static_cast<int64_t>(below(2));
    return (at::randn({size + offset}) * 30)
        .clamp(-127, 127)
        .to(type)
        .as_strided(shape, strides, offset);
  }

  std::mt19937 random_;
};

TEST(Property, FilesTensorsAndARunningAverageAgreeWithPlainArithmetic) {
  const ScratchFolder folder;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const RandomCase random(seed);
    const std::vector<fs::path> paths = random.save_in(folder);
    RunningAverage running;
    for (const StateDict& state : random.states) running.add(state);
    const StateDict live = running.mean();
    std::vector<std::string> warnings;  // Random inputs give many, which would fill the log.
    const StateDict in_memory = average_checkpoints(paths, {}, &warnings);
    AverageOptions options;
    options.weights = random.weights;
    options.run.fsync = false;
    average(paths, folder / "weighted", options);
    const StateDict weighted = load_state_dict(folder / "weighted");
    ASSERT_EQ(in_memory.keys(), random.states.front().keys());
    for (const std::string& name : in_memory.keys()) {
      EXPECT_TRUE(same_bits(in_memory[name], random.mean(name, false))) << name;
      EXPECT_TRUE(same_bits(live[name], random.mean(name, false))) << name;
      EXPECT_TRUE(same_bits(weighted[name], random.mean(name, true))) << name;
    }
    for (const std::string number : {"0", "1", "2", "3"}) {
      const auto is_tied = [&](const StateDict& state) {
        return state["w" + number].is_alias_of(state["twin" + number]);
      };
      if (in_memory["w" + number].numel() == 0) continue;
      EXPECT_EQ(is_tied(weighted), std::ranges::all_of(random.states, is_tied)) << number;
    }
  }
}

TEST(Property, AnyChunkSizeKernelAndThreadCountAgreeWithPlainArithmetic) {
  const ScratchFolder folder;
  const std::vector<const Kernels*> kernels = available_kernels();
  for (unsigned seed = 1000; seed < 1150; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase random(seed);
    const bool weighted = random.below(2) == 0;
    AverageOptions options{.format = OutputFormat::libtorch};
    if (weighted) options.weights = random.weights;
    Job job(Choice::listed(random.save_in(folder)), resolve(options), "out");
    Layout layout = job.lay_out("out");

    ::setenv("CKAVG_KERNEL", std::string(kernels[random.below(kernels.size())]->name).c_str(), 1);
    std::vector<char> bytes;
    run_engine(layout, [&](const OutputFile& file) { return memory_sink(bytes, file.size); },
               {.threads = static_cast<unsigned>(1 + random.below(4))},
               {16 + random.below(size_t{2} << random.below(18))});
    ::unsetenv("CKAVG_KERNEL");

    const auto model = torch::jit::pickle_load(bytes).toGenericDict().at("model").toGenericDict();
    for (const std::string& name : random.states.front().keys()) {
      EXPECT_TRUE(same_bits(model.at(name).toTensor(), random.mean(name, weighted))) << name;
    }
  }
}

}  // namespace
}  // namespace ckavg
