// Accessors for Python's containers and numbers in a pickle graph. They hide the different ways in
// which a pickle can build the same value.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"
#include "codec/pickle.h"

namespace ckavg::pickle {

/// One reference from a node to a child.
struct Edge {
  Id from;
  uint32_t index;
  bool is_update;  ///< Whether `index` refers to the node's updates rather than its parts.
};

Id& target(Graph& graph, Edge edge);

/// A named child of a container.
struct Member {
  std::string name;
  Id value;
  std::vector<Edge> route;  ///< The edges from the container to the value.
};

/// Returns the items of a dict or any other mapping, or the elements of a list or tuple, which are
/// named by position. An item whose key is neither text nor an integer is named by position too, as
/// in "#3".
///
/// A small pickle can reuse one container or key any number of times, so the size of the result is
/// charged to `work`.
std::vector<Member> items(const Graph& graph, Id container, Allowance& work);

/// Returns the attributes of an instance.
std::vector<Member> attributes(const Graph& graph, Id object, Allowance& work);

/// Returns the value that a dict has under the text `key`, or nullopt.
std::optional<Id> find_item(const Graph& graph, Id dict, std::string_view key);

bool is_sequence(const Graph& graph, Id id);

/// Returns the value of a Python or NumPy number, or nullopt for any other node.
std::optional<double> as_number(const Graph& graph, Id id);

/// Returns the value of a non-negative integer. For any other node, throws an error that calls the
/// pickle damaged and names the value as `what`.
uint64_t as_size(const Graph& graph, Id id, std::string_view what);

/// Applies `as_size` to each element of a tuple, a list or a torch.Size.
std::vector<uint64_t> as_sizes(const Graph& graph, Id id, Allowance& work);

}  // namespace ckavg::pickle
