// Python's containers and numbers as they appear in a pickle graph, whichever way they were built.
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
  bool is_update;  ///< Whether `index` counts the node's updates or its parts.
};

Id& target(Graph& graph, Edge edge);

/// A named child of a container.
struct Member {
  std::string name;
  Id value;
  std::vector<Edge> route;  ///< From the container to the value.
};

/// The items of a dict or any other mapping, or the elements of a list or tuple under their
/// positions. Keys that are neither text nor integers are named by their position too.
///
/// A pickle can use one container or key any number of times, so what is listed is charged to
/// `work`.
std::vector<Member> items(const Graph& graph, Id container, Allowance& work);

/// The attributes of an instance.
std::vector<Member> attributes(const Graph& graph, Id object, Allowance& work);

/// The value that a dict has under the text `key`.
std::optional<Id> find_item(const Graph& graph, Id dict, std::string_view key);

bool is_sequence(const Graph& graph, Id id);

/// The value of a Python or NumPy number.
std::optional<double> as_number(const Graph& graph, Id id);

/// The value of an integer that is not negative. Anything else is damage; `what` names it.
uint64_t as_size(const Graph& graph, Id id, std::string_view what);

/// The same for each element of a tuple, a list or a torch.Size.
std::vector<uint64_t> as_sizes(const Graph& graph, Id id, Allowance& work);

}  // namespace ckavg::pickle
