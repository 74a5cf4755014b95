#include "formats/dcp/metadata_file.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_view.h"

namespace ckavg::dcp {
namespace {

using pickle::Graph;
using pickle::Id;
using pickle::Kind;
using pickle::Update;

[[noreturn]] void reject(std::string_view what) {
  fail(ErrorKind::corrupt, "it is not a distributed checkpoint's metadata: {}", what);
}

// The metadata grows with tensors times ranks, so no fixed limit on the graph fits every real file.
// Unlike a zip's pickle, the metadata is never compressed, so the limit can safely scale with the
// file's size. The graph of a real file takes about 12 times that size.
Graph read_graph(std::string metadata) {
  const Limit limit{std::max<uint64_t>(limits::kPickleGraph.most, 32 * metadata.size()),
                    "1 GiB for a pickle's objects, or 32 times the file's size"};
  return pickle::read(std::move(metadata), limit).graph;
}

Id& state_of(Graph& graph, Id object) {
  const std::span<Update> updates = graph[object].updates();
  if (updates.empty() || updates.back().op != Update::Op::set_state) {
    reject("an object has no state");
  }
  return updates.back().value;
}

// Returns a pointer to an attribute's value, or null if the attribute is missing or None.
Id* find_field(Graph& graph, Id object, std::string_view name) {
  if (graph[object].updates().empty()) return nullptr;
  const std::span<Update> fields = graph[state_of(graph, object)].updates();
  if (fields.size() > 64) reject("an object has too many fields");
  for (Update& item : fields) {
    if (graph[item.key].text() == name && graph[item.value].kind() != Kind::none) {
      return &item.value;
    }
  }
  return nullptr;
}

Id& field(Graph& graph, Id object, std::string_view name) {
  Id* value = find_field(graph, object, name);
  if (value == nullptr) reject(fmt::format("an object lacks {}", name));
  return *value;
}

std::string text_of(const Graph& graph, Id id) {
  if (!graph[id].is_text() || graph[id].text().size() > 4096) reject("a name is not text");
  return std::string(graph[id].text());
}

// A torch.Size is a call on a tuple.
Shape read_size(const Graph& graph, Id id) {
  if (graph[id].kind() == Kind::call && !graph[graph[id].parts()[1]].parts().empty()) {
    id = graph[graph[id].parts()[1]].parts()[0];
  }
  if (graph[id].kind() != Kind::tuple || graph[id].parts().size() > limits::kRank.most) {
    reject("a size is malformed");
  }
  Shape sizes;
  for (const Id size : graph[id].parts()) sizes.push_back(pickle::as_size(graph, size, "a size"));
  return sizes;
}

// Since torch 2.2 the properties' state is a tuple, and before that a dict.
Id& dtype_field(Graph& graph, Id properties) {
  const std::span<Id> tuple = graph[state_of(graph, properties)].parts();
  return tuple.empty() ? field(graph, properties, "dtype") : tuple.front();
}

class IndexReader {
 public:
  explicit IndexReader(std::string metadata) : graph_(read_graph(std::move(metadata))) {}

  Index run() && {
    for (const Update& item : graph_[field(graph_, graph_.root, "state_dict_metadata")].updates()) {
      add_item(text_of(graph_, item.key), item.value);
    }
    if (const Id* paths = find_field(graph_, graph_.root, "planner_data")) {
      for (const Update& item : graph_[*paths].updates()) add_path(item);
    }
    for (const Update& item : graph_[field(graph_, graph_.root, "storage_data")].updates()) {
      add_blob(item.key, item.value);
    }
    for (const auto& [place, extent] : unplaced_) {
      if (volume(extent) == 0) continue;
      fail(ErrorKind::corrupt, "no file holds the chunk of {} at {}. Did every rank finish saving?",
           quote(index_.items[place.first].name), to_string(place.second));
    }
    return std::move(index_);
  }

 private:
  void add_item(const std::string& name, Id description) {
    const size_t number = index_.items.size();
    limits::kTensors.check(number + 1);
    naming_.spend(name.size());
    if (!numbers_.emplace(name, number).second) reject("a name is there twice");
    Item& item = index_.items.emplace_back(Item{.name = name, .path = {name}});
    if (graph_.maker_name(description).ends_with("BytesStorageMetadata")) {
      unplaced_[{number, {}}] = {};
      return;
    }
    const std::string_view dtype =
        graph_.global_name(dtype_field(graph_, field(graph_, description, "properties")));
    item.dtype = find_dtype(&DTypeInfo::name, dtype.substr(dtype.find('.') + 1));
    if (!item.dtype) {
      fail(ErrorKind::unsupported, "{} has the unknown dtype {}", quote(name), quote(dtype));
    }
    item.shape = read_size(graph_, field(graph_, description, "size"));
    for (const Update& chunk : graph_[field(graph_, description, "chunks")].updates()) {
      naming_.spend(8 * item.shape.size());
      if (++chunk_count_ > graph_.size()) reject("its chunks are repeated");
      Shape& extent = unplaced_[{number, read_size(graph_, field(graph_, chunk.value, "offsets"))}];
      // A rank with no rows has an empty chunk where another's begins.
      if (extent.empty() || volume(extent) == 0) {
        extent = read_size(graph_, field(graph_, chunk.value, "sizes"));
      }
    }
  }

  void add_path(const Update& mapping) {
    const auto number = numbers_.find(text_of(graph_, mapping.key));
    const std::span<const Id> steps = graph_[mapping.value].parts();
    if (number == numbers_.end() || graph_[mapping.value].kind() != Kind::tuple || steps.empty() ||
        steps.size() > 64) {
      return;
    }
    std::vector<std::string> path;
    for (const Id step : steps) {
      path.push_back(graph_[step].is_text() ? text_of(graph_, step)
                                            : std::to_string(graph_[step].number()));
    }
    if (join(path, ".") == number->first) index_.items[number->second].path = std::move(path);
  }

  void add_blob(Id key, Id place) {
    const std::string name = text_of(graph_, field(graph_, key, "fqn"));
    const auto number = numbers_.find(name);
    if (number == numbers_.end()) {
      reject(fmt::format("{} is stored, but not described", quote(name)));
    }
    const Id* offset = find_field(graph_, key, "offset");
    const Shape origin = offset != nullptr ? read_size(graph_, *offset) : Shape();
    const auto chunk = unplaced_.extract({number->second, origin});
    if (!chunk) reject(fmt::format("{} has no chunk at {}", quote(name), to_string(origin)));

    const Id* transforms = find_field(graph_, place, "transform_descriptors");
    if (const auto list = transforms != nullptr ? pickle::items(graph_, *transforms, naming_)
                                                : std::vector<pickle::Member>();
        !list.empty()) {
      fail(ErrorKind::unsupported, "its data is transformed with {}. Save it without _extensions",
           quote(graph_[list.front().value].text()));
    }
    const std::string file = text_of(graph_, field(graph_, place, "relative_path"));
    if (file.ends_with(".safetensors")) {
      fail(ErrorKind::unsupported,
           "its data files are safetensors. Save it in the default serialization_format");
    }
    if (file.find_first_of(std::string_view("/\0", 2)) != std::string::npos || file.empty() ||
        file.starts_with('.')) {
      fail(ErrorKind::corrupt, "it puts {} in {}, which is not a file in its folder", quote(name),
           quote(file));
    }
    const auto [known, is_new] = file_numbers_.emplace(file, index_.files.size());
    if (is_new) index_.files.push_back(file);
    index_.blobs.push_back({number->second,
                            {origin, chunk.mapped()},
                            known->second,
                            pickle::as_size(graph_, field(graph_, place, "offset"), "an offset"),
                            pickle::as_size(graph_, field(graph_, place, "length"), "a length")});
  }

  Graph graph_;
  Index index_;
  size_t chunk_count_ = 0;
  Allowance naming_{limits::kNamingWork};  // The memo lets a small file repeat long names.
  std::unordered_map<std::string, size_t> numbers_;
  std::unordered_map<std::string, size_t> file_numbers_;
  std::map<std::pair<size_t, Shape>, Shape> unplaced_;  // Extents, by item and origin.
};

}  // namespace

Index read_index(std::string metadata) { return IndexReader(std::move(metadata)).run(); }

std::string write_index(std::string metadata, const Index& index,
                        const std::vector<bool>& dropped) {
  Graph graph = read_graph(std::move(metadata));
  // The pickle may share objects, so copy each object and its state before editing.
  const auto own = [&](Id& object) {
    object = graph.add_copy(object);
    state_of(graph, object) = graph.add_copy(state_of(graph, object));
    return object;
  };

  auto& places = graph.edit_updates(field(graph, graph.root, "storage_data"));
  size_t kept = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const Blob& blob = index.blobs[i];
    if (dropped[blob.item]) continue;
    const Id place = own(places[i].value);
    field(graph, place, "offset") = graph.add_integer(static_cast<int64_t>(blob.offset));
    field(graph, place, "length") = graph.add_integer(static_cast<int64_t>(blob.size));
    places[kept++] = places[i];
  }
  places.resize(kept);

  auto& items = graph.edit_updates(field(graph, graph.root, "state_dict_metadata"));
  std::unordered_set<std::string_view> dropped_names;
  for (size_t i = 0; i < items.size(); ++i) {
    if (dropped[i]) dropped_names.insert(index.items[i].name);
    if (const std::optional<DType> dtype = index.items[i].dtype) {
      dtype_field(graph, own(field(graph, own(items[i].value), "properties"))) =
          graph.add_global("torch", name_of(*dtype));
    }
  }
  const auto is_dropped = [&](const Update& item) {
    return dropped_names.contains(graph[item.key].text());
  };
  std::erase_if(items, is_dropped);
  if (const Id* paths = find_field(graph, graph.root, "planner_data")) {
    std::erase_if(graph.edit_updates(*paths), is_dropped);
  }
  return pickle::write(graph);
}

}  // namespace ckavg::dcp
