// The tensor API, against LibTorch's own arithmetic and its own reader and writer.

#include "ckavg/libtorch.h"

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/modules/batchnorm.h>

#include "ckavg/average.h"
#include "same_bits.h"
#include "store/files.h"
#include "testing.h"

namespace ckavg {
namespace {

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
  for (const auto& item : state) {
    EXPECT_TRUE(same_bits(loaded[item.key()], item.value())) << item.key();
  }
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
