#include "codec/pickle_view.h"

#include <bit>

#include "base/fail.h"
#include "base/text.h"
#include "codec/bytes.h"

namespace ckavg::pickle {
namespace {

std::string key_name(const Node& key, size_t position, Allowance& work) {
  work.spend(key.text().size());
  if (key.is_text()) return std::string(key.text());
  if (key.kind() == Kind::integer) return std::to_string(key.number());
  return fmt::format("#{}", position);
}

std::vector<Member> direct_items(const Graph& graph, Id container, Allowance& work) {
  const Node& node = graph[container];
  work.spend(sizeof(Member) * (node.parts().size() + node.updates().size()));
  std::vector<Member> found;
  for (uint32_t i = 0; node.kind() == Kind::tuple && i < node.parts().size(); ++i) {
    found.push_back({std::to_string(i), node.parts()[i], {{container, i, false}}});
  }
  for (uint32_t i = 0; i < node.updates().size(); ++i) {
    const Update& update = node.updates()[i];
    if (update.op != Update::Op::set_item && update.op != Update::Op::append) continue;
    std::string name = update.op == Update::Op::append
                           ? std::to_string(found.size())
                           : key_name(graph[update.key], found.size(), work);
    found.push_back({std::move(name), update.value, {{container, i, true}}});
  }
  return found;
}

// Appends `members` to `found`, with `route` prepended to the route of each member.
void append_with_route(const std::vector<Edge>& route, std::vector<Member> members,
                       std::vector<Member>& found) {
  if (route.empty() && found.empty()) {
    found = std::move(members);
    return;
  }
  for (Member& member : members) {
    member.route.insert(member.route.begin(), route.begin(), route.end());
    found.push_back(std::move(member));
  }
}

// Python 2 passed an OrderedDict its items as a list of [key, value] lists.
std::vector<Member> paired_items(const Graph& graph, Id list, Allowance& work) {
  std::vector<Member> found;
  for (const Member& pair : direct_items(graph, list, work)) {
    const std::vector<Member> halves = direct_items(graph, pair.value, work);
    if (halves.size() != 2) continue;
    found.push_back({key_name(graph[halves[0].value], found.size(), work),
                     halves[1].value,
                     {pair.route.front(), halves[1].route.front()}});
  }
  return found;
}

std::optional<Id> first_argument(const Graph& graph, Id id) {
  if (graph[id].kind() != Kind::call) return std::nullopt;
  const Node& arguments = graph[graph[id].parts()[1]];
  if (arguments.kind() != Kind::tuple || arguments.parts().empty()) return std::nullopt;
  return arguments.parts().front();
}

// Returns the start of a bytes object, which is enough to decode a number. Protocol 2 stores bytes
// as the call _codecs.encode(text, "latin1").
std::string first_bytes(const Graph& graph, Id id) {
  constexpr size_t kEnough = 32;
  const std::optional<Id> text = first_argument(graph, id);
  if (!text || graph.maker_name(id) != "_codecs.encode") {
    return std::string(graph[id].text().substr(0, kEnough));
  }
  std::string bytes;
  unsigned high_bits = 0;
  for (const char c : graph[*text].text().substr(0, kEnough)) {
    const auto unit = static_cast<unsigned char>(c);
    if (unit >= 0xc0) {
      high_bits = (unit & 0x03U) << 6U;
    } else {
      bytes += static_cast<char>(unit < 0x80 ? unit : high_bits | (unit & 0x3fU));
    }
  }
  return bytes;
}

std::optional<double> numpy_number(const Graph& graph, Id id) {
  const std::optional<Id> dtype = first_argument(graph, id);
  if (!dtype || !graph.maker_name(id).ends_with("multiarray.scalar")) return std::nullopt;
  const std::optional<Id> code = first_argument(graph, *dtype);
  if (!code) return std::nullopt;
  const std::string_view type = graph[*code].text();
  const std::string bytes = first_bytes(graph, graph[graph[id].parts()[1]].parts().back());
  ByteReader in(bytes, "a NumPy scalar");
  if (type == "f8") return in.read<double>();
  if (type == "f4") return in.read<float>();
  if (type == "i8") return static_cast<double>(in.read<int64_t>());
  if (type == "i4") return in.read<int32_t>();
  return std::nullopt;
}

}  // namespace

Id& target(Graph& graph, Edge edge) {
  Node& node = graph[edge.from];
  return edge.is_update ? node.updates()[edge.index].value : node.parts()[edge.index];
}

std::vector<Member> items(const Graph& graph, Id container, Allowance& work) {
  std::vector<Member> found;
  if (const std::optional<Id> first = first_argument(graph, container)) {
    const std::vector<Edge> route = {{container, 1, false},
                                     {graph[container].parts()[1], 0, false}};
    const std::string_view maker = graph.maker_name(container);
    if (maker == "collections.OrderedDict") {
      append_with_route(route, paired_items(graph, *first, work), found);
    }
    // LibTorch wraps each container in a call that only tags the container with a type.
    if (maker.starts_with("torch.jit._pickle.")) {
      append_with_route(route, direct_items(graph, *first, work), found);
    }
  }
  append_with_route({}, direct_items(graph, container, work), found);
  return found;
}

std::vector<Member> attributes(const Graph& graph, Id object, Allowance& work) {
  std::vector<Member> found;
  const std::span<const Update> updates = graph[object].updates();
  for (uint32_t i = 0; i < updates.size(); ++i) {
    if (updates[i].op != Update::Op::set_state) continue;
    append_with_route({{object, i, true}}, items(graph, updates[i].value, work), found);
  }
  return found;
}

std::optional<Id> find_item(const Graph& graph, Id dict, std::string_view key) {
  for (const Update& item : graph[dict].updates()) {
    if (item.op == Update::Op::set_item && graph[item.key].text() == key) return item.value;
  }
  return std::nullopt;
}

bool is_sequence(const Graph& graph, Id id) {
  return graph[id].kind() == Kind::list || graph[id].kind() == Kind::tuple;
}

std::optional<double> as_number(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.kind() == Kind::integer) return static_cast<double>(node.number());
  if (node.kind() == Kind::real) return std::bit_cast<double>(node.number());
  return numpy_number(graph, id);
}

uint64_t as_size(const Graph& graph, Id id, std::string_view what) {
  if (graph[id].kind() != Kind::integer || graph[id].number() < 0) {
    fail(ErrorKind::corrupt, "the pickle is damaged: {} is not a whole number of 0 or more", what);
  }
  return static_cast<uint64_t>(graph[id].number());
}

std::vector<uint64_t> as_sizes(const Graph& graph, Id id, Allowance& work) {
  const Id sequence =
      graph.maker_name(id) == "torch.Size" ? first_argument(graph, id).value_or(id) : id;
  if (!is_sequence(graph, sequence))
    fail(ErrorKind::corrupt, "the pickle is damaged: a shape is not a sequence");
  std::vector<uint64_t> sizes;
  for (const Member& size : items(graph, sequence, work)) {
    sizes.push_back(as_size(graph, size.value, "a size"));
  }
  return sizes;
}

}  // namespace ckavg::pickle
