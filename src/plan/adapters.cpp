#include "plan/adapters.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "engine/reduction.h"
#include "frameworks/lora.h"
#include "frameworks/tensor_names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// One tensor, as each input has it.
struct Row {
  size_t entry = 0;  // The donor's.
  std::vector<const Tensor*> tensors;

  [[nodiscard]] bool exists() const { return !tensors.empty(); }
};

struct Module {
  lora::Names names;
  Row a, b, bias, alpha;

  [[nodiscard]] uint64_t rank(size_t input) const { return a.tensors[input]->shape()[0]; }
};

bool are_factors(const Tensor* a, const Tensor* b) {
  return a->shape().size() > 1 && b->shape().size() > 1 && a->shape()[0] == b->shape()[1] &&
         a->bytes() > 0 && b->bytes() > 0;
}

std::vector<Module> find_modules(const MatchedSet& model) {
  std::unordered_map<std::string_view, size_t> places;
  const auto row_of = [&](const std::string& name) {
    // Most models have no factors, so this waits until one is found.
    for (size_t i = places.size(); i < model.items.size(); ++i)
      places.emplace(model.items[i].name, i);
    const auto place = places.find(name);
    if (place == places.end()) return Row();
    Row row{.entry = model.items[place->second].entry};
    for (const Entry* entry : model.counterparts[place->second]) {
      if (entry->tensor() == nullptr || family_of(entry->tensor()->dtype()) == Family::complex ||
          family_of(entry->tensor()->dtype()) > Family::integer)
        return Row();
      row.tensors.push_back(entry->tensor());
    }
    return row;
  };
  std::vector<Module> modules;
  for (const Weights::Item& item : model.items) {
    const std::optional<lora::Names> names = lora::names_beside(item.name);
    if (!names) continue;
    Module module{*names, row_of(names->a), row_of(names->b), row_of(names->bias),
                  row_of(names->alpha)};
    if (module.a.exists() && std::ranges::equal(module.a.tensors, module.b.tensors, are_factors)) {
      modules.push_back(std::move(module));
    }
  }
  return modules;
}

// All of the factor along its rank, and a few of its other rows or columns.
Region sample_of(const Row& factor, size_t rank_axis) {
  constexpr uint64_t kMost = 32;
  Region sample = Region::whole(factor.tensors);
  for (size_t axis = 0; axis < sample.box.extent.size(); ++axis) {
    const uint64_t size = sample.box.extent[axis];
    if (axis == rank_axis) continue;
    sample.box.extent[axis] = axis < 2 ? std::min(size, kMost) : 1;
    sample.box.origin[axis] = (size - sample.box.extent[axis]) / 2;
  }
  return sample;
}

// Sums of squares: of the mean update, and of how far the product of the mean factors is from it.
struct Errors {
  double update = 0;
  double error = 0;

  void add(const std::vector<std::vector<double>>& a, std::span<const Numbers> b, uint64_t rank,
           const Arithmetic& weights) {
    const size_t columns = a.front().size() / rank;
    for (size_t row = 0; row < b.front().size() / rank; ++row) {
      for (size_t column = 0; column < columns; ++column) {
        double exact = 0;
        double rough = 0;
        for (size_t k = 0; k < rank; ++k) {
          double mean_a = 0;
          double mean_b = 0;
          for (size_t input = 0; input < weights.factors.size(); ++input) {
            const double x = a[input][(k * columns) + column];
            const double y = b[input][(row * rank) + k];
            exact += weights.share(input) * x * y;
            mean_a += weights.share(input) * x;
            mean_b += weights.share(input) * y;
          }
          rough += mean_a * mean_b;
        }
        update += exact * exact;
        error += (rough - exact) * (rough - exact);
      }
    }
  }
};

class Joiner {
 public:
  Joiner(std::span<const CheckpointPtr> inputs, size_t donor, const Arithmetic& weights, Plan& plan)
      : inputs_(inputs), donor_(donor), weights_(weights), plan_(plan) {}

  std::vector<size_t> run(const std::vector<Module>& modules, AveragedSets sets) && {
    for (const Module& module : modules) join(module);
    if (!ranks_.empty() && sets == AveragedSets::weights_alone) {
      fail(ErrorKind::usage,
           "--lora exact changes the adapter's config, so the output must be a folder as the donor "
           "is");
    }
    for (const auto& [folder, ranks] : ranks_) {
      plan_.texts[folder / lora::kConfigFile] = config_of(donor_, folder).with_ranks(ranks);
    }
    plan_.outdates_optimizer = true;
    plan_.diagnostics.add(
        Code::lora_rank,
        "the exact adapter has a rank of up to {}. Any optimizer is left out, as it would not fit",
        largest_rank_);
    return std::move(done_);
  }

 private:
  const lora::Config& config_of(size_t input, const fs::path& folder) {
    const fs::path file = inputs_[input]->path / folder / lora::kConfigFile;
    if (!configs_.contains(file) && !is_file(file)) {
      fail(
          ErrorKind::unsupported,
          "--lora exact needs each adapter's scale, and there is no {}. List the adapters' folders",
          quote(file.native()));
    }
    return configs_.try_emplace(file, file).first->second;
  }

  // What each input's B is multiplied by, so that the output's scale gives its share of the update.
  std::vector<double> factors_for(const Module& module, uint64_t total_rank) {
    std::vector<double> factors(shares_.begin(), weights_.end());
    if (!module.alpha.exists()) {
      const Entry& entry = inputs_[donor_]->entries[module.a.entry];
      const bool is_in_subfolder =
          !entry.path.empty() && entry.path.front().kind == Segment::Kind::component;
      const fs::path folder = is_in_subfolder ? entry.name.substr(0, entry.path.front().end) : "";
      ranks_[folder][module.names.module] = total_rank;
      for (size_t i = 0; i < factors.size(); ++i) {
        factors[i] *= config_of(i, folder).scale_of(module.names.module, module.rank(i));
      }
      return factors;
    }
    // The donor's alpha stays, so the output's scale is that over the new rank.
    done_.push_back(module.alpha.entry);
    const auto is_scalar = [](const Tensor* tensor) { return volume(tensor->shape()) == 1; };
    std::vector<double> alphas;
    for (const Tensor* alpha : module.alpha.tensors) {
      if (!is_scalar(alpha))
        fail(ErrorKind::corrupt, "{} is not one number", quote(module.names.alpha));
      reduce_samples(
          std::vector{Region::whole({alpha})},
          [&](size_t /*item*/, std::span<const Numbers> read) { alphas.push_back(read[0][0]); });
    }
    if (!std::isnormal(alphas[donor_]))
      fail(ErrorKind::unsupported, "the donor's {} is {}", quote(module.names.alpha),
           alphas[donor_]);
    for (size_t i = 0; i < factors.size(); ++i) {
      factors[i] *= alphas[i] / static_cast<double>(module.rank(i)) *
                    static_cast<double>(total_rank) / alphas[donor_];
    }
    return factors;
  }

  [[nodiscard]] DType dtype_of(const Row& row) const {
    return plan_.cast.value_or(row.tensors[donor_]->dtype());
  }

  [[nodiscard]] ValuePtr scaled(const std::string& name, DType dtype,
                                const std::vector<const Tensor*>& tensors,
                                const std::vector<double>& factors) const {
    Arithmetic how = Arithmetic::multipliers(factors);
    how.sum_in_float64 = weights_.sum_in_float64;
    return Value::sum_of(name, dtype, tensors.front()->shape(),
                         {tensors, std::make_shared<Arithmetic>(how)});
  }

  void join_along(size_t axis, const std::string& name, const Row& row,
                  const std::vector<double>& factors) {
    Join join;
    Shape shape = row.tensors[donor_]->shape();
    shape[axis] = 0;
    for (size_t i = 0; i < factors.size(); ++i) {
      const Box whole = Box::whole(row.tensors[i]->shape());
      Shape across = whole.extent;
      across[axis] = shape[axis];
      if (across != shape) {
        fail(ErrorKind::mismatch, "{} is {} in {}, which is not of the donor's base model",
             quote(name), to_string(whole.extent), quote(inputs_[i]->path.native()));
      }
      Box place = whole;
      place.origin[axis] = std::exchange(shape[axis], shape[axis] + whole.extent[axis]);
      join.blocks.push_back(
          {place, scaled(name, dtype_of(row), {row.tensors[i]}, {factors[i]}), whole});
    }
    plan_.values[row.entry] = Value::joined(name, dtype_of(row), shape, std::move(join));
    done_.push_back(row.entry);
  }

  void join(const Module& module) {
    uint64_t rank = 0;
    for (size_t i = 0; i < inputs_.size(); ++i) rank += module.rank(i);
    largest_rank_ = std::max(largest_rank_, rank);
    const std::vector<double> factors = factors_for(module, rank);
    join_along(0, module.names.a, module.a, std::vector<double>(factors.size(), 1));
    join_along(1, module.names.b, module.b, factors);
    if (!module.bias.exists()) return;
    const auto fits = [&](const Tensor* bias) {
      return bias->shape() == Shape{module.b.tensors[0]->shape()[0]};
    };
    if (!std::ranges::all_of(module.bias.tensors, fits))
      fail(ErrorKind::mismatch, "{} does not fit its factor", quote(module.names.bias));
    plan_.values[module.bias.entry] =
        scaled(module.names.bias, dtype_of(module.bias), module.bias.tensors, factors);
    done_.push_back(module.bias.entry);
  }

  std::span<const CheckpointPtr> inputs_;
  size_t donor_;
  const Arithmetic& weights_;
  Plan& plan_;
  std::map<fs::path, lora::Config> configs_;
  std::map<fs::path, std::map<std::string, uint64_t>> ranks_;  // By the subfolder of each adapter.
  uint64_t largest_rank_ = 0;
  std::vector<size_t> done_;
};

}  // namespace

void report_error_of_factors(const MatchedSet& model, const Arithmetic& weights,
                             Diagnostics& found) {
  constexpr size_t kSampledModules = 16;
  constexpr double kTolerated = 0.03;
  if (std::ranges::none_of(model.items, is_lora_factor, &Weights::Item::name)) return;
  const std::vector<Module> modules = find_modules(model);
  std::vector<Region> samples;
  const size_t count = std::min(modules.size(), kSampledModules);
  for (size_t i = 0; i < count; ++i) {
    const Module& module = modules[i * modules.size() / count];
    samples.push_back(sample_of(module.a, 0));
    samples.push_back(sample_of(module.b, 1));
  }
  Errors sums;
  std::vector<std::vector<double>> a;
  reduce_samples(samples, [&](size_t i, std::span<const Numbers> factors) {
    if (i % 2 == 1) {
      sums.add(a, factors, samples[i].box.extent[1], weights);
      return;
    }
    a.clear();
    for (const Numbers& factor : factors) a.emplace_back(factor.begin(), factor.end());
  });

  if (modules.empty()) {
    found.add(Code::lora_factors,
              "LoRA's factors are averaged one by one, which is not the mean of their products");
    return;
  }
  const double error = sums.error == 0 ? 0 : std::sqrt(sums.error / sums.update);
  found.add(
      error <= kTolerated ? Code::lora_error : Code::lora_factors,
      "LoRA's factors are averaged one by one, so the update is {:.2f}% off the mean of their "
      "products. --lora exact has no such error, at a higher rank",
      100 * error);
}

std::vector<size_t> join_factors(std::span<const CheckpointPtr> inputs, size_t donor,
                                 const MatchedSet& model, const Arithmetic& weights,
                                 AveragedSets sets, Plan& plan) {
  const std::vector<Module> modules = find_modules(model);
  for (const Weights::Item& item : model.items) {
    if (!is_dora_magnitude(item.name)) continue;
    fail(ErrorKind::unsupported,
         "{} shows that these are DoRA adapters, for which --lora exact has no form. Merge each "
         "into its base, and average those",
         quote(item.name));
  }
  const auto factors = std::ranges::count_if(model.items, is_lora_factor, &Weights::Item::name);
  if (modules.empty() || factors != std::ssize(modules)) {
    fail(ErrorKind::unsupported, "--lora exact needs pairs of LoRA's factors, and {} has {}",
         quote(inputs[donor]->path.native()), factors == 0 ? "none" : "a factor that is in none");
  }
  return Joiner(inputs, donor, weights, plan).run(modules, sets);
}

}  // namespace ckavg
