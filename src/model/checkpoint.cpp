#include "model/checkpoint.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "model/weight_keys.h"

namespace ckavg {

std::span<const Tensor> Entry::parts() const {
  if (const Tensor* dense = tensor()) return {dense, 1};
  return std::get<Opaque>(data).parts;
}

uint64_t Entry::bytes() const {
  uint64_t total = 0;
  for (const Tensor& part : parts()) total += part.bytes();
  return total;
}

bool Changes::drops(std::string_view name) const {
  return drop_optimizer && std::ranges::any_of(optimizer_keys, [&](const std::string& key) {
           return is_within_key(name, key);
         });
}

bool Changes::casts(std::span<const Entry> entries) const {
  for (size_t i = 0; !cast && i < entries.size(); ++i) {
    if (values[i] && values[i]->dtype != entries[i].tensor()->dtype()) return true;
  }
  return cast.has_value();
}

Weights Checkpoint::weights(const std::vector<std::string>& keys) const {
  return weights_under(entries, keys.empty() ? std::vector<std::string>{""} : keys);
}

std::vector<NamedValue> named_values(const Checkpoint& checkpoint, const Weights& weights,
                                     std::span<const ValuePtr> values) {
  if (!checkpoint.has_whole_tensors) {
    fail(ErrorKind::unsupported,
         "{} is split by tensor or pipeline parallelism, and only its trainer knows how the shares "
         "fit together. It can be averaged only into its own format",
         quote(checkpoint.path.native()));
  }
  std::vector<NamedValue> named;

  // Keyed by identity, so that tied tensors stay tied.
  std::unordered_map<std::string, ValuePtr> copies;

  for (const auto& [name, index] : weights.items) {
    if (index < values.size() && values[index]) {
      named.push_back({name, values[index]});
      continue;
    }
    const Entry& entry = checkpoint.entries[index];
    const Tensor* tensor = entry.tensor();
    if (tensor == nullptr) {
      fail(ErrorKind::unsupported, "{}: {} is {}, which can only be written in its own format",
           quote(checkpoint.path.native()), quote(name), std::get<Opaque>(entry.data).what);
    }
    ValuePtr& copy = copies[tensor->identity()];
    if (!copy) copy = Value::copy_of(name, *tensor);
    named.push_back({name, copy});
  }
  return named;
}

}  // namespace ckavg
