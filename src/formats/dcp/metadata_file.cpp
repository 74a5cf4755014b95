#include "formats/dcp/metadata_file.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_folding.h"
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
// file's size. With nothing folded, the graph of a real file takes about 12 times that size.
pickle::FoldedPickle read_folded(std::string metadata) {
  // Each chunk has one instance of each of these classes.
  constexpr auto kFolded =
      std::to_array<std::string_view>({"ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"});
  const Limit limit{std::max<uint64_t>(limits::kPickleGraph.most, 32 * metadata.size()),
                    "1 GiB for a pickle's objects, or 32 times the file's size"};
  return {std::move(metadata), limit, kFolded};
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

// Calls `use` with a graph, and with the id that the object has in that graph once it is unfolded.
template <typename Use>
void with_object(pickle::FoldedPickle& metadata, Id object, const Use& use) {
  if (metadata.graph[object].kind() != Kind::folded) return use(metadata.graph, object);
  pickle::Unfolded unfolded = metadata.unfold(object);
  use(unfolded.graph, unfolded.graph.root);
}

class IndexReader {
 public:
  explicit IndexReader(std::string metadata) : pickle_(read_folded(std::move(metadata))) {}

  Index run() && {
    for (const Update& item : graph_[field(graph_, graph_.root, "state_dict_metadata")].updates()) {
      add_item(text_of(graph_, item.key), item.value);
    }
    if (const Id* paths = find_field(graph_, graph_.root, "planner_data")) {
      for (const Update& item : graph_[*paths].updates()) add_path(item);
    }
    const auto places = graph_[field(graph_, graph_.root, "storage_data")].updates();
    index_.blobs.reserve(places.size());
    for (const Update& item : places) {
      Blob& blob = index_.blobs.emplace_back();
      with_object(pickle_, item.key, [&](Graph& graph, Id key) { find_chunk(graph, key, blob); });
      with_object(pickle_, item.value,
                  [&](Graph& graph, Id place) { read_place(graph, place, blob); });
    }
    check_all_placed();
    return std::move(index_);
  }

 private:
  struct Chunk {
    size_t box_start;
    bool is_empty = false;
    bool is_placed = false;  // Whether some blob holds the chunk.
  };

  // Returns a function that gives a chunk's origin, for chunks of the item with this number.
  [[nodiscard]] auto origins_in(size_t item) const {
    return [this, rank = index_.items[item].shape.size()](const Chunk& chunk) {
      return std::span(index_.coordinates).subspan(chunk.box_start, rank);
    };
  }

  void check_all_placed() const {
    for (size_t item = 0; item < chunks_.size(); ++item) {
      for (const Chunk& chunk : chunks_[item]) {
        if (chunk.is_placed || chunk.is_empty) continue;
        const std::span<const uint64_t> origin = origins_in(item)(chunk);
        fail(ErrorKind::corrupt,
             "no file holds the chunk of {} at {}. Did every rank finish saving?",
             quote(index_.items[item].name), to_string({origin.begin(), origin.end()}));
      }
    }
  }

  void add_item(const std::string& name, Id description) {
    const size_t number = index_.items.size();
    limits::kTensors.check(number + 1);
    naming_.spend(name.size());
    if (!numbers_.emplace(name, number).second) reject("a name is there twice");
    Item& item = index_.items.emplace_back(Item{.name = name, .path = {name}});
    if (graph_.maker_name(description).ends_with("BytesStorageMetadata")) {
      chunks_.push_back({{.box_start = 0}});
      return;
    }
    const std::string_view dtype =
        graph_.global_name(dtype_field(graph_, field(graph_, description, "properties")));
    item.dtype = find_dtype(&DTypeInfo::name, dtype.substr(dtype.find('.') + 1));
    if (!item.dtype) {
      fail(ErrorKind::unsupported, "{} has the unknown dtype {}", quote(name), quote(dtype));
    }
    item.shape = read_size(graph_, field(graph_, description, "size"));
    std::vector<Chunk>& chunks = chunks_.emplace_back();
    for (const Update& chunk : graph_[field(graph_, description, "chunks")].updates()) {
      naming_.spend(8 * item.shape.size());
      if (++chunk_count_ > graph_.size()) reject("its chunks are repeated");
      with_object(pickle_, chunk.value,
                  [&](Graph& graph, Id object) { chunks.push_back(add_box(graph, object, item)); });
    }
    // A rank with no rows has an empty chunk where another's begins. Keep the one that has
    // elements.
    std::ranges::stable_sort(chunks, {}, &Chunk::is_empty);
    std::ranges::stable_sort(chunks, std::ranges::lexicographical_compare, origins_in(number));
    chunks.erase(std::ranges::unique(chunks, std::ranges::equal, origins_in(number)).begin(),
                 chunks.end());
  }

  Chunk add_box(Graph& graph, Id chunk, const Item& item) {
    const Shape origin = read_size(graph, field(graph, chunk, "offsets"));
    const Shape extent = read_size(graph, field(graph, chunk, "sizes"));
    if (origin.size() != item.shape.size() || extent.size() != item.shape.size()) {
      fail(ErrorKind::corrupt, "{} has {}, but a chunk of {} at {}", quote(item.name),
           count_of(item.shape.size(), "dimension"), to_string(extent), to_string(origin));
    }
    const Chunk added{.box_start = index_.coordinates.size(), .is_empty = volume(extent) == 0};
    std::ranges::copy(origin, std::back_inserter(index_.coordinates));
    std::ranges::copy(extent, std::back_inserter(index_.coordinates));
    return added;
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

  // Fills in the blob's item and box, from a key of "storage_data".
  void find_chunk(Graph& graph, Id key, Blob& blob) {
    const std::string name = text_of(graph, field(graph, key, "fqn"));
    const auto number = numbers_.find(name);
    if (number == numbers_.end()) {
      reject(fmt::format("{} is stored, but not described", quote(name)));
    }
    const Id* offset = find_field(graph, key, "offset");
    const Shape origin = offset != nullptr ? read_size(graph, *offset) : Shape();
    std::vector<Chunk>& chunks = chunks_[number->second];
    const auto origin_of = origins_in(number->second);
    const auto chunk = std::ranges::partition_point(chunks, [&](const Chunk& other) {
      return std::ranges::lexicographical_compare(origin_of(other), origin);
    });
    if (chunk == chunks.end() || !std::ranges::equal(origin_of(*chunk), origin) ||
        std::exchange(chunk->is_placed, true)) {
      reject(fmt::format("{} has no chunk at {}", quote(name), to_string(origin)));
    }
    blob.item = static_cast<uint32_t>(number->second);
    blob.box_start = chunk->box_start;
  }

  // Fills in the blob's file, offset and size, from a value of "storage_data".
  void read_place(Graph& graph, Id place, Blob& blob) {
    const Id* transforms = find_field(graph, place, "transform_descriptors");
    if (const auto list = transforms != nullptr ? pickle::items(graph, *transforms, naming_)
                                                : std::vector<pickle::Member>();
        !list.empty()) {
      fail(ErrorKind::unsupported, "its data is transformed with {}. Save it without _extensions",
           quote(graph[list.front().value].text()));
    }
    const std::string file = text_of(graph, field(graph, place, "relative_path"));
    if (file.ends_with(".safetensors")) {
      fail(ErrorKind::unsupported,
           "its data files are safetensors. Save it in the default serialization_format");
    }
    if (file.find_first_of(std::string_view("/\0", 2)) != std::string::npos || file.empty() ||
        file.starts_with('.')) {
      fail(ErrorKind::corrupt, "it puts {} in {}, which is not a file in its folder",
           quote(index_.items[blob.item].name), quote(file));
    }
    const auto [known, is_new] = file_numbers_.try_emplace(file, index_.files.size());
    if (is_new) index_.files.push_back(file);
    blob.file = static_cast<uint32_t>(known->second);
    blob.offset = pickle::as_size(graph, field(graph, place, "offset"), "an offset");
    blob.size = pickle::as_size(graph, field(graph, place, "length"), "a length");
  }

  pickle::FoldedPickle pickle_;
  Graph& graph_ = pickle_.graph;
  Index index_;
  size_t chunk_count_ = 0;
  Allowance naming_{limits::kNamingWork};  // The memo lets a small file repeat long names.
  std::unordered_map<std::string, size_t> numbers_;
  std::unordered_map<std::string, size_t> file_numbers_;
  std::vector<std::vector<Chunk>> chunks_;  // For each item, sorted by origin.
};

void set_place(Graph& graph, Id place, const Blob& blob) {
  field(graph, place, "offset") = graph.add_integer(static_cast<int64_t>(blob.offset));
  field(graph, place, "length") = graph.add_integer(static_cast<int64_t>(blob.size));
}

}  // namespace

Box Index::box_of(const Blob& blob) const {
  const auto rank = std::ssize(items[blob.item].shape);
  const auto origin = coordinates.begin() + static_cast<ptrdiff_t>(blob.box_start);
  return {{origin, origin + rank}, {origin + rank, origin + (2 * rank)}};
}

Index read_index(std::string metadata) { return IndexReader(std::move(metadata)).run(); }

std::string write_index(std::string metadata, const Index& index,
                        const std::vector<bool>& dropped) {
  pickle::FoldedPickle folded = read_folded(std::move(metadata));
  Graph& graph = folded.graph;
  // The pickle may share objects, so copy each object and its state before editing.
  const auto own = [&](Id& object) {
    object = graph.add_copy(object);
    state_of(graph, object) = graph.add_copy(state_of(graph, object));
    return object;
  };

  auto& places = graph.edit_updates(field(graph, graph.root, "storage_data"));
  // A folded place is edited as it is written. A copy of the node keeps two uses of it apart.
  std::vector<std::pair<Id, const Blob*>> folded_places;  // By ascending id.
  size_t kept = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const Blob& blob = index.blobs[i];
    if (dropped[blob.item]) continue;
    Id& place = places[i].value;
    if (graph[place].kind() == Kind::folded) {
      place = graph.add_copy(place);
      folded_places.emplace_back(place, &blob);
    } else {
      set_place(graph, own(place), blob);
    }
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
  return pickle::write(folded, [&](Id id, Graph& object) {
    const auto place =
        std::ranges::lower_bound(folded_places, id, {}, &std::pair<Id, const Blob*>::first);
    if (place != folded_places.end() && place->first == id) {
      set_place(object, object.root, *place->second);
    }
  });
}

}  // namespace ckavg::dcp
