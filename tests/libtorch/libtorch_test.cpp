// The tensor API, against LibTorch's own arithmetic and its own reader and writer.

#include "ckavg/libtorch.h"

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/modules/batchnorm.h>

#include <fstream>
#include <random>

#include "ckavg/average.h"
#include "io/input_file.h"
#include "testing.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bits = [](const at::Tensor& tensor) {
    return tensor.flatten().clone(at::MemoryFormat::Contiguous).view(at::kByte);
  };
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && bits(a).equal(bits(b));
}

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
    states.resize(1 + below(5));
    const std::array types = {at::kDouble,   at::kFloat, at::kHalf,
                              at::kBFloat16, at::kLong,  at::kChar};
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
      if (weighted)
        term = wide == at::kLong ? term * static_cast<int64_t>(weights[i])
                                 : term * (weights[i] / total);
      sum = i == 0 ? term : sum + term;
    }
    if (wide == at::kLong)
      return sum.div(static_cast<int64_t>(total), "trunc").to(first.scalar_type());
    return (weighted ? sum : sum / total).to(first.scalar_type());
  }

  std::vector<StateDict> states;
  std::vector<double> weights;

 private:
  size_t below(size_t limit) { return random_() % limit; }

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

TEST(LibTorch, RandomCheckpointsAgreeWithPlainArithmetic) {
  const ScratchFolder folder;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const RandomCase random(seed);
    std::vector<fs::path> paths;
    RunningAverage running;
    for (const StateDict& state : random.states) {
      paths.push_back(pickle_save(state, folder / std::to_string(paths.size())));
      running.add(state);
    }
    const StateDict live = running.mean();
    const StateDict in_memory = average_checkpoints(paths);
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
  }
}

TEST(LibTorch, PickleLoadReadsTheLibtorchFormat) {
  const ScratchFolder folder;
  save_state_dict({{"w", at::ones({2})}}, folder / "a.pt");
  save_state_dict({{"w", at::zeros({2})}}, folder / "b.safetensors");
  average({folder / "a.pt", folder / "b.safetensors"}, folder / "out",
          {.format = OutputFormat::libtorch});
  const std::string bytes = read_small_file(folder / "out");
  const auto model =
      torch::jit::pickle_load({bytes.begin(), bytes.end()}).toGenericDict().at("model");
  EXPECT_TRUE(model.toGenericDict().at("w").toTensor().equal(at::full({2}, 0.5)));
}

TEST(LibTorch, TiesAndUntypedDTypesSurviveSavingAndLoading) {
  const ScratchFolder folder;
  const at::Tensor shared = at::randn({3, 2}).t();
  const StateDict state = {{"z", shared},
                           {"f8", at::randn({4}).to(at::kFloat8_e4m3fn)},
                           {"a", shared},
                           {"u16", at::ones({}, at::kUInt16)},
                           {"mask", at::ones({2}, at::kBool)}};
  save_state_dict(state, folder / "a.pt");
  const StateDict loaded = load_state_dict(folder / "a.pt");
  ASSERT_EQ(loaded.keys(), state.keys());
  for (const auto& item : state)
    EXPECT_TRUE(same_bits(loaded[item.key()], item.value())) << item.key();
  EXPECT_TRUE(loaded["a"].is_alias_of(loaded["z"]));
}

TEST(LibTorch, ARunningAverageOfMasksStaysFinite) {
  const at::Tensor mask = at::tensor(
      {std::numeric_limits<float>::lowest(), -std::numeric_limits<float>::infinity(), 1.0F});
  RunningAverage running;
  EXPECT_THAT([&] { return running.mean(); }, fails(ErrorKind::usage));
  for (int i = 0; i < 5; ++i) running.add({{"mask", mask}});
  EXPECT_TRUE(same_bits(running.mean()["mask"], mask));
}

TEST(LibTorch, AMismatchChangesNothing) {
  torch::nn::BatchNorm1d module(2);
  RunningAverage running;
  running.add(*module);
  StateDict wrong = running.mean();
  wrong["weight"] = at::full({2}, 9.0);
  wrong["running_var"] = at::ones({1});
  EXPECT_THAT([&] { running.add(wrong); },
              fails(ErrorKind::mismatch, "'running_var' should be [2]"));
  EXPECT_THAT([&] { load_into(*module, wrong); }, fails(ErrorKind::mismatch));
  EXPECT_TRUE(module->weight.equal(at::ones({2})) && running.mean()["weight"].equal(at::ones({2})));

  wrong["running_var"] = at::ones({2});
  running.add(wrong);
  load_into(*module, running.mean());
  EXPECT_TRUE(module->weight.equal(at::full({2}, 5.0)));
}

}  // namespace
}  // namespace ckavg
