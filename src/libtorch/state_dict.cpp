#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>

#include <deque>
#include <map>
#include <unordered_map>

#include "base/text.h"
#include "commands/average/job.h"
#include "formats/open.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/torch/torch_file.h"
#include "frameworks/weights.h"
#include "libtorch/tensors.h"
#include "publish/destination.h"
#include "store/store.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using Fill = std::function<void(Layout&, const OpenSink&)>;

void copy_layout(Layout& layout, const OpenSink& open_sink) { run_engine(layout, open_sink, {}); }

// Evaluates `weights` into tensors. The engine writes them to memory as the plain dicts that
// pickle_load accepts, and pickle_load builds the tensors. pickle_load holds several copies of the
// bytes, so a large model is converted in batches.
StateDict to_tensors(const std::vector<NamedValue>& weights, const Fill& write) {
  constexpr uint64_t kBatchBytes = uint64_t{128} << 20U;
  std::unordered_map<const Value*, at::Tensor> tensors;
  for (auto next = weights.begin(); next != weights.end();) {
    std::vector<NamedValue> batch;
    for (uint64_t size = 0; next != weights.end() && size < kBatchBytes; ++next) {
      if (!tensors.try_emplace(next->value.get()).second) continue;
      batch.push_back({std::to_string(batch.size()), next->value});
      size += next->value->bytes();
    }
    Layout layout =
        Layout::single(pytorch::lay_out_weights(batch, pytorch::Loader::libtorch_raw, ""));
    std::vector<char> bytes;
    write(layout, [&](const OutputFile& file) { return memory_sink(bytes, file.size); });
    const auto model = torch::jit::pickle_load(bytes).toGenericDict().at("model").toGenericDict();
    for (const auto& [name, value] : batch) {
      tensors[value.get()] = model.at(name).toTensor().view(to_scalar_type(value->dtype));
    }
  }
  StateDict state;
  for (const auto& [name, value] : weights) state.insert(name, tensors.at(value.get()));
  return state;
}

void collect(const torch::nn::Module& module, const std::string& prefix, StateDict& state) {
  for (const auto& own : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& item : own) {
      if (item.value().defined()) state.insert(prefix + item.key(), item.value().detach());
    }
  }
  for (const auto& child : module.named_children()) {
    collect(*child.value(), prefix + child.key() + '.', state);
  }
}

Tensor describe_tensor(const std::string& name, const at::Tensor& tensor) {
  const DType dtype = dtype_of(name, tensor);
  const auto packed = std::make_shared<const at::Tensor>(packed_on_cpu(tensor));
  const std::string_view bytes(static_cast<const char*>(packed->const_data_ptr()),
                               packed->nbytes());
  const Shape shape(tensor.sizes().begin(), tensor.sizes().end());
  return {
      name,
      dtype,
      shape,
      {Piece::packed(whole_record(source_from_memory(name, bytes, packed)), Box::whole(shape))}};
}

std::string view_identity(const at::Tensor& tensor) {
  return c10::str(tensor.const_data_ptr(), tensor.device(), tensor.scalar_type(), tensor.sizes(),
                  tensor.strides(), tensor.is_conj(), tensor.is_neg());
}

}  // namespace

at::ScalarType to_scalar_type(DType dtype) {
  for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
    const auto type = static_cast<at::ScalarType>(i);
    if (c10::getDtypeNames(type).first == name_of(dtype) && !c10::isQIntType(type)) return type;
  }
  refuse(ErrorKind::unsupported, "LibTorch has no plain tensors of ", name_of(dtype));
}

DType dtype_of(const std::string& name, const at::Tensor& tensor) {
  const bool dense = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
                     !tensor.is_quantized() && !tensor.is_meta();
  const std::optional<DType> dtype =
      dense ? find_dtype(&DTypeInfo::name, c10::getDtypeNames(tensor.scalar_type()).first)
            : std::nullopt;
  if (!dtype) refuse(ErrorKind::unsupported, quote(name), " is not a dense tensor with data");
  return *dtype;
}

at::Tensor packed_on_cpu(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

void check_same_layout(const StateDict& expected, const StateDict& given) {
  for (const auto& item : expected) {
    const at::Tensor* other = given.find(item.key());
    if (other == nullptr) refuse(ErrorKind::mismatch, "the state dict lacks ", quote(item.key()));
    dtype_of(item.key(), *other);
    if (other->sizes() != item.value().sizes()) {
      refuse(ErrorKind::mismatch, quote(item.key()), " should be ", item.value().sizes(),
             ", but is ", other->sizes());
    }
  }
  for (const auto& item : given) {
    if (!expected.contains(item.key())) {
      refuse(ErrorKind::mismatch, "the state dict has ", quote(item.key()),
             ", which was not expected");
    }
  }
}

StateDict load_state_dict(const fs::path& path, const std::vector<std::string>& keys) {
  const StoreScope scope({});
  const CheckpointPtr checkpoint = open_checkpoint(as_input(path));
  return to_tensors(named_values(*checkpoint, find_weights(*checkpoint, keys)), copy_layout);
}

StateDict average_checkpoints(const std::vector<fs::path>& paths, const AverageOptions& options,
                              std::vector<std::string>* warnings) {
  const StoreScope scope(options.run);
  Recipe recipe = resolve(options);
  recipe.output.format = OutputFormat::torch;
  Job job(choose_inputs(paths, recipe), recipe, {});
  StateDict state = to_tensors(job.weights_alone(), [&](Layout& layout, const OpenSink& open_sink) {
    job.write(layout, open_sink);
  });
  for (const std::string& warning : job.result().warnings) {
    if (warnings != nullptr) {
      warnings->push_back(warning);
    } else {
      TORCH_WARN(warning);
    }
  }
  return state;
}

void save_state_dict(const StateDict& state, const fs::path& path) {
  const StoreScope scope({});
  std::deque<Tensor> tensors;
  std::map<std::string, ValuePtr> values;
  std::vector<NamedValue> weights;
  for (const auto& item : state) {
    // Throws unless there is data for view_identity.
    dtype_of(item.key(), item.value());

    ValuePtr& value = values[view_identity(item.value())];
    if (!value) {
      tensors.push_back(describe_tensor(item.key(), item.value()));
      value = Value::copy_of(item.key(), tensors.back());
    }
    weights.push_back({item.key(), value});
  }
  Layout layout =
      Layout::single(path.extension() == ".safetensors"
                         ? safetensors::lay_out_weights(weights, "")
                         : pytorch::lay_out_weights(weights, pytorch::Loader::python, ""));
  const RunOptions options;
  store_of(path).recover(path);
  Destination destination(path, {}, options);
  const std::unique_ptr<Draft> draft = destination.begin();
  copy_layout(layout, [&](const OutputFile& file) { return draft->create(file.name, file.size); });
  destination.publish(*draft);
}

StateDict state_dict(const torch::nn::Module& module) {
  StateDict state;
  collect(module, "", state);
  return state;
}

void load_into(torch::nn::Module& module, const StateDict& state) {
  const StateDict own = state_dict(module);
  check_same_layout(own, state);
  const at::NoGradGuard no_grad;
  for (const auto& item : own) item.value().copy_(state[item.key()]);
}

}  // namespace ckavg
