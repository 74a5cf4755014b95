#include "formats/torch/tensor_nodes.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "codec/pickle_view.h"

namespace ckavg::pytorch {
namespace {

using pickle::Graph;
using pickle::Id;
using pickle::Kind;
using pickle::Node;

// A function and its argument tuple. A Call need not be a node of the graph, because
// _rebuild_from_type receives the inner function and its arguments separately.
struct Call {
  Id function;
  Id arguments;
};

constexpr std::string_view kFromCpu = "_rebuild_device_tensor_from_cpu_tensor";

// Returns a torch global's name without its module, since functions have moved between modules
// across versions. Returns an empty string for any other node.
std::string_view short_name(const Graph& graph, Id global) {
  const Node& node = graph[global];
  return node.kind() == Kind::global && node.text().starts_with("torch.") ? node.name() : "";
}

Call call_of(const Graph& graph, Id id) { return {graph[id].parts()[0], graph[id].parts()[1]}; }

Id argument(const Graph& graph, Call call, size_t index) {
  const Node& arguments = graph[call.arguments];
  if (arguments.kind() != Kind::tuple || index >= arguments.parts().size()) {
    fail(ErrorKind::corrupt, "the pickle is damaged: {} lacks arguments",
         quote(graph.global_name(call.function)));
  }
  return arguments.parts()[index];
}

// Returns the call `id` and the calls that it wraps, outermost first.
std::vector<Call> unwrap(const Graph& graph, Id id) {
  std::vector<Call> calls = {call_of(graph, id)};
  while (calls.size() < 8) {
    const Call call = calls.back();
    const std::string_view name = short_name(graph, call.function);
    if (name.starts_with("_rebuild_from_type")) {
      calls.push_back({argument(graph, call, 0), argument(graph, call, 2)});
    } else if ((name.starts_with("_rebuild_parameter") || name == kFromCpu) &&
               graph[argument(graph, call, 0)].kind() == Kind::call) {
      calls.push_back(call_of(graph, argument(graph, call, 0)));
    } else {
      break;
    }
  }
  return calls;
}

std::optional<StorageId> decode_storage(const Graph& graph, Id id) {
  if (graph[id].kind() != Kind::persistent_id) return std::nullopt;
  const std::span<const Id> fields = graph[graph[id].parts()[0]].parts();
  // A legacy save of a whole model also uses persistent ids for each module's class and its source
  // code.
  if (!fields.empty() && graph[fields[0]].text() == "module") return std::nullopt;
  if (fields.size() < 5 || graph[fields[0]].text() != "storage" || !graph[fields[2]].is_text() ||
      graph[fields[2]].text().size() > pickle::Graph::kLongestName) {
    fail(ErrorKind::unsupported, "the pickle refers to outside data that is not a storage");
  }
  const std::string_view type = short_name(graph, fields[1]);
  const std::optional<DType> dtype =
      type == "UntypedStorage" ? DType::uint8 : find_dtype(&DTypeInfo::torch_storage, type);
  if (!dtype) {
    fail(ErrorKind::unsupported, "it has a storage of the unknown type {}",
         quote(graph.global_name(fields[1])));
  }
  StorageId storage{graph[fields[2]].text(), *dtype,
                    pickle::as_size(graph, fields[4], "a storage's size")};
  if (fields.size() > 5 && graph[fields[5]].parts().size() == 3) {
    storage.view_offset = pickle::as_size(graph, graph[fields[5]].parts()[1], "a view's offset");
  }
  return storage;
}

Shape decode_sizes(const Graph& graph, Id tuple) {
  if (graph[tuple].kind() != Kind::tuple) {
    fail(ErrorKind::corrupt, "the pickle is damaged: a shape or its strides are not a tuple");
  }
  Shape sizes;
  sizes.reserve(graph[tuple].parts().size());
  for (const Id size : graph[tuple].parts()) {
    sizes.push_back(pickle::as_size(graph, size, "a size"));
  }
  return sizes;
}

bool has_flag(const Graph& graph, Id flags, std::string_view name) {
  const std::span<const pickle::Update> items = graph[flags].updates();
  if (items.size() > 16) {
    fail(ErrorKind::corrupt, "the pickle is damaged: a tensor has too many flags");
  }
  return std::ranges::any_of(items, [&](const pickle::Update& item) {
    return graph[item.key].text() == name && graph[item.value].number() != 0;
  });
}

std::string kind_of_opaque(std::string_view function) {
  if (contains(function, "qtensor")) return "a quantised tensor";
  if (contains(function, "sparse")) return "a sparse tensor";
  if (contains(function, "meta")) return "a tensor with no data";
  if (contains(function, "subclass")) return "a tensor subclass, such as a DTensor's shard";
  return fmt::format("a tensor made by {}", quote(function));
}

// Describes everything reachable from a node, in a form that does not depend on memo numbers or
// storage keys, so that the descriptions from different files can be compared.
Opaque decode_opaque(const Graph& graph, const Archive& archive, Id id, std::string_view name,
                     Allowance& work) {
  Opaque opaque{.what = kind_of_opaque(short_name(graph, unwrap(graph, id).back().function))};
  constexpr uint64_t kWorkPerPart = 512;
  std::unordered_map<Id, size_t> order;
  for (std::vector<Id> pending = {id}; !pending.empty();) {
    const Id next = pending.back();
    pending.pop_back();
    const Node& node = graph[next];
    std::vector<Id> children;
    node.for_each_child([&](Id child) { children.push_back(child); });
    work.spend(node.text().size() + (16 * (children.size() + 1)));
    if (!children.empty() && !order.emplace(next, order.size()).second) {
      opaque.description += fmt::format("@{} ", order[next]);
    } else if (const std::optional<StorageId> storage = decode_storage(graph, next)) {
      opaque.description += fmt::format("{} ", name_of(storage->dtype));
      work.spend(kWorkPerPart);
      opaque.parts.push_back(Tensor::bytes_of(storage_record(archive, *storage)));
    } else if (auto dense = is_tensor_node(graph, next) ? decode_dense(graph, archive, next, name)
                                                        : std::nullopt) {
      work.spend(kWorkPerPart);
      opaque.parts.push_back(std::move(*dense));
    } else {
      opaque.description +=
          fmt::format("{}:{}:{}:{} ", static_cast<int>(node.kind()), node.number(),
                      std::hash<std::string_view>()(node.text()), children.size());
      pending.insert(pending.end(), children.begin(), children.end());
    }
  }
  return opaque;
}

Id add_sizes(Graph& graph, const Shape& sizes) {
  std::vector<Id> elements;
  for (const uint64_t size : sizes) {
    elements.push_back(graph.add_integer(static_cast<int64_t>(size)));
  }
  return graph.add_tuple(elements);
}

Call add_dense_call(Graph& graph, const PackedTensor& tensor, Id device, bool legacy,
                    Id requires_grad) {
  const std::string_view type = info(tensor.dtype).torch_storage;
  const bool untyped = type.empty();
  if (untyped && legacy) {
    fail(ErrorKind::unsupported,
         "torch cannot load {} from a legacy file. Add --format torch to write a zip",
         name_of(tensor.dtype));
  }
  const uint64_t count = volume(tensor.shape) * (untyped ? size_of(tensor.dtype) : 1);
  std::vector<Id> fields = {graph.add_text("storage"),
                            untyped ? graph.add_global("torch.storage", "UntypedStorage")
                                    : graph.add_global("torch", type),
                            graph.add_text(tensor.key), device,
                            graph.add_integer(static_cast<int64_t>(count))};
  if (legacy) fields.push_back(graph.add_none());

  std::vector<Id> arguments = {
      graph.add_object(Kind::persistent_id, std::array{graph.add_tuple(fields)}),
      graph.add_integer(0),
      add_sizes(graph, tensor.shape),
      add_sizes(graph, tensor.strides),
      requires_grad,
      graph.add_ordered_dict()};
  if (untyped) arguments.push_back(graph.add_global("torch", name_of(tensor.dtype)));
  return {graph.add_global("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2"),
          graph.add_tuple(arguments)};
}

}  // namespace

std::vector<StorageId> reachable_storages(const Graph& graph) {
  const std::vector<uint32_t> references = graph.count_references();
  std::vector<StorageId> storages;
  std::unordered_set<std::string_view> seen;
  for (Id id = 0; id < graph.size(); ++id) {
    if (references[id] == 0) continue;
    const std::optional<StorageId> storage = decode_storage(graph, id);
    if (storage && seen.insert(storage->key).second) storages.push_back(*storage);
  }
  return storages;
}

RecordPtr storage_record(const Archive& archive, const StorageId& storage) {
  RecordPtr record = archive.find_storage(storage.key);
  if (!record) {
    fail(ErrorKind::corrupt, "the pickle refers to the storage {}, which is missing",
         quote(storage.key));
  }
  const uint64_t expected = checked_multiply(storage.count, size_of(storage.dtype));
  if (record->size != expected) {
    fail(ErrorKind::corrupt, "record {} should have {}, but has {}", quote(record->name),
         count_of(expected, "byte"), record->size);
  }
  return record;
}

bool is_tensor_node(const Graph& graph, Id id) {
  return graph[id].kind() == Kind::call &&
         short_name(graph, graph[id].parts()[0]).starts_with("_rebuild_");
}

std::optional<Tensor> decode_dense(const Graph& graph, const Archive& archive, Id id,
                                   std::string_view name) {
  const Call call = unwrap(graph, id).back();
  const std::string_view function = short_name(graph, call.function);
  const bool untyped = function == "_rebuild_tensor_v3";
  if (!untyped && !is_one_of(function, {"_rebuild_tensor", "_rebuild_tensor_v2"})) return {};
  const std::optional<StorageId> storage = decode_storage(graph, argument(graph, call, 0));
  if (!storage) return {};
  const std::optional<DType> dtype =
      untyped ? find_dtype(&DTypeInfo::name, short_name(graph, argument(graph, call, 6)))
              : storage->dtype;
  if (!dtype) return {};

  const uint64_t offset = checked_add(
      storage->view_offset, pickle::as_size(graph, argument(graph, call, 1), "an offset"));
  const Shape shape = decode_sizes(graph, argument(graph, call, 2));
  Tensor tensor(name, *dtype, shape,
                {{storage_record(archive, *storage), checked_multiply(offset, size_of(*dtype)),
                  Box::whole(shape), decode_sizes(graph, argument(graph, call, 3))}});
  if (const size_t flags = untyped ? 7 : 6; graph[call.arguments].parts().size() > flags) {
    tensor.conjugated = has_flag(graph, argument(graph, call, flags), "conj");
    tensor.negated = has_flag(graph, argument(graph, call, flags), "neg");
  }
  return tensor;
}

std::variant<Tensor, Opaque> decode_tensor(const Graph& graph, const Archive& archive, Id id,
                                           std::string_view name, Allowance& work) {
  if (std::optional<Tensor> dense = decode_dense(graph, archive, id, name)) {
    work.spend(32 * dense->shape().size());
    return std::move(*dense);
  }
  return decode_opaque(graph, archive, id, name, work);
}

Id add_tensor(Graph& graph, const PackedTensor& tensor) {
  const Id device = graph.add_text("cpu");
  const Call call = add_dense_call(graph, tensor, device, false, graph.add_boolean(false));
  return graph.add_call(call.function, call.arguments);
}

Id add_tensor_like(Graph& graph, Id model, const PackedTensor& tensor) {
  std::vector<Call> calls = unwrap(graph, model);
  const std::span<const Id> old = graph[calls.back().arguments].parts();
  const std::span<const Id> old_storage = graph[graph[old[0]].parts()[0]].parts();
  Call inner = add_dense_call(graph, tensor, old_storage[3], old_storage.size() > 5,
                              old.size() > 4 ? old[4] : graph.add_boolean(false));
  for (calls.pop_back(); !calls.empty(); calls.pop_back()) {
    const std::string_view name = short_name(graph, calls.back().function);
    const Id copy = graph.add_copy(calls.back().arguments);
    const std::span<Id> arguments = graph[copy].parts();
    if (name.starts_with("_rebuild_from_type")) {
      arguments[0] = inner.function;
      arguments[2] = inner.arguments;
    } else {
      arguments[0] = graph.add_call(inner.function, inner.arguments);
    }
    // This wrapper converts to a dtype of its own on loading, which would undo a cast.
    if (name == kFromCpu && arguments.size() > 1 &&
        short_name(graph, old_storage[1]) != info(tensor.dtype).torch_storage) {
      arguments[1] = graph.add_global("torch", name_of(tensor.dtype));
    }
    inner = {calls.back().function, copy};
  }
  return graph.add_call(inner.function, inner.arguments);
}

}  // namespace ckavg::pytorch
