// How PyTorch represents storages and tensors in a pickle:
//
//   storage   the persistent id ("storage", class, key, device, count), and a view in legacy files
//   tensor    _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks[, flags])
//             _rebuild_tensor_v3, for untyped storages, which has the dtype before the flags
//
// Parameters and subclasses are further calls around these.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "codec/pickle.h"
#include "formats/torch/archive.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

struct StorageId {
  std::string_view key;  ///< A view into the graph's memory.
  DType dtype;           ///< uint8 for an untyped storage.
  uint64_t count;
  uint64_t view_offset = 0;  ///< In elements.
};

/// Returns the storages that are reachable from the root, each once, in order of first mention.
std::vector<StorageId> reachable_storages(const pickle::Graph& graph);

/// Returns the byte range of a storage. Throws if the storage is missing or does not have the
/// stated size.
RecordPtr storage_record(const Archive& archive, const StorageId& storage);

/// Whether a node builds a tensor of any kind.
bool is_tensor_node(const pickle::Graph& graph, pickle::Id id);

/// Returns the location of a tensor node's data, or nullopt if the tensor is not a plain array.
/// `name` is used in error messages.
std::optional<Tensor> decode_dense(const pickle::Graph& graph, const Archive& archive,
                                   pickle::Id id, std::string_view name);

/// Like `decode_dense`, but returns an Opaque for any other kind of tensor. Many tensors may share
/// the same child nodes, so the cost is charged to `work`.
std::variant<Tensor, Opaque> decode_tensor(const pickle::Graph& graph, const Archive& archive,
                                           pickle::Id id, std::string_view name, Allowance& work);

/// A tensor that fills a storage of its own.
struct PackedTensor {
  std::string key;
  DType dtype;
  Shape shape;
  Shape strides;
};

/// Adds a plain tensor on the CPU.
pickle::Id add_tensor(pickle::Graph& graph, const PackedTensor& tensor);

/// Adds a tensor with the class, attributes and device of the dense tensor `model`.
pickle::Id add_tensor_like(pickle::Graph& graph, pickle::Id model, const PackedTensor& tensor);

}  // namespace ckavg::pytorch
