#include "formats/torch/torch_file.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "formats/torch/plain_state.h"
#include "formats/torch/rewrite.h"
#include "formats/torch/tensor_nodes.h"

namespace ckavg::pytorch {
namespace {

constexpr Format kZip = {.name = "torch", .suffix = ".pt"};
constexpr Format kLegacy = {.name = "torch-legacy", .suffix = ".pt"};

// Detects a file saved under torch.serialization.skip_data, which leaves holes for the storages. In
// such a file the pickle has a checksum, but no storage does.
bool has_placeholder_data(const Archive& archive, std::span<const Entry> entries) {
  bool filled = false;
  for (const Entry& entry : entries) {
    for (const Tensor& part : entry.parts()) {
      const Record& storage = *part.first_piece().record;
      if (storage.crc != Crc::none) return false;
      filled = filled || storage.size > 0;
    }
  }
  return filled && archive.pickle->crc != Crc::none;
}

// The pickle's graph is large, so it is not kept. `lay_out` parses the pickle again, which happens
// only for the donor (the input that the output is modelled on).
class TorchFile final : public Checkpoint {
 public:
  TorchFile(const Source& file, Archive archive, Scope scope, const PickleCallback& on_pickle = {})
      : Checkpoint(file.label(), archive.legacy ? kLegacy : kZip) {
    const pickle::Graph graph = pickle::read(archive.pickle->read(limits::kPickleBytes)).graph;
    Catalog catalog = make_catalog(graph, archive, scope, on_pickle != nullptr);
    if (on_pickle) on_pickle(graph, catalog);
    entries = std::move(catalog.entries);
    routes_ = std::move(catalog.routes);
    numpy_arrays_ = std::move(catalog.numpy_arrays);
    metadata.state = plain_state(graph, archive);
    if (archive.provenance) metadata.provenance = archive.provenance->read();
    metadata.format = format.name;
    metadata.has_room_for_provenance = !archive.legacy;
    files = {path};
    if (has_placeholder_data(archive, entries)) {
      diagnostics.add(
          Code::placeholder_data,
          "{} looks as if it was saved with skip_data, so its weights may be placeholders",
          quote(file.label()));
    }
    if (scope != Scope::whole) return;
    // The routes are valid only for these exact bytes. Record their checksum, so that the second
    // read in `lay_out` fails if the pickle has changed.
    Record pinned = *archive.pickle;
    pinned.crc = Crc::crc32;
    pinned.checksum = checksum(Crc::crc32, graph.source());
    archive.pickle = std::make_shared<Record>(std::move(pinned));
    archive_ = std::move(archive);
  }

  [[nodiscard]] bool allows_new_shapes() const override { return true; }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout = Layout::single(in_file(
        path.native(), [&] { return rewrite(archive_.value(), entries, routes_, changes); }));
    std::vector<std::string> arrays;
    std::ranges::copy_if(numpy_arrays_, std::back_inserter(arrays), [&](const std::string& name) {
      return std::ranges::any_of(changes.keys, [&](const std::string& key) {
        return key.empty() ? !contains(name, "rng") : name.starts_with(key + '.');
      });
    });
    if (!arrays.empty()) {
      layout.diagnostics.add(Code::numpy_arrays,
                             "NumPy arrays are not averaged, and keep the donor's values: {}",
                             quote_some(arrays));
    }
    return layout;
  }

 private:
  std::optional<Archive> archive_;  // Only for Scope::whole.
  Routes routes_;
  std::vector<std::string> numpy_arrays_;
};

DType stated_dtype(const Value& value, Loader loader) {
  if (loader == Loader::python || !info(value.dtype).torch_storage.empty()) return value.dtype;
  for (const DType raw : {DType::int8, DType::int16, DType::int32, DType::int64}) {
    if (loader == Loader::libtorch_raw && size_of(raw) == size_of(value.dtype)) return raw;
  }
  fail(ErrorKind::unsupported, "{} is {}, which torch::pickle_load cannot read", quote(value.name),
       name_of(value.dtype));
}

bool recognises(const Probe& probe) { return is_zip(probe.head) || is_legacy(probe.head); }

CheckpointPtr open_file(const SourcePtr& file, std::string_view head, Scope scope,
                        const PickleCallback& on_pickle) {
  return in_file(file->label(), [&] {
    Archive archive = is_legacy(head) ? read_legacy(file) : read_zip(file, 0, file->size());
    return std::make_shared<TorchFile>(*file, std::move(archive), scope, on_pickle);
  });
}

CheckpointPtr open(const Probe& probe, Scope scope) {
  return open_file(probe.file, probe.head, scope, {});
}

// Puts the weights into the mapping `model` of the graph, and lays out a zip of the whole graph.
OutputFile fill_state_dict(pickle::Graph& graph, pickle::Id model,
                           std::span<const NamedValue> weights, Loader loader,
                           const std::string& provenance) {
  std::vector<OutputStorage> storages;
  std::unordered_map<const Value*, pickle::Id> nodes;
  for (const auto& [name, value] : weights) {
    const auto [node, is_new] = nodes.try_emplace(value.get());
    if (is_new) {
      const Elements elements = Elements::whole(value);
      storages.push_back({std::to_string(storages.size()), elements, size_of(value->dtype)});
      node->second =
          add_tensor(graph, {storages.back().key, stated_dtype(*value, loader), value->shape,
                             packed_strides(value->shape, elements.order)});
    }
    graph.set_item(model, name, node->second);
  }
  const RecordPtr pickle = whole_record(source_from_bytes("the output", pickle::write(graph)));
  return lay_out_zip({}, pickle, storages, provenance);
}

}  // namespace

const Driver kDriver = {.recognises = recognises, .open = open};

CheckpointPtr open_rank_file(const SourcePtr& file, Scope scope, const PickleCallback& on_pickle) {
  return open_file(file, file->read(0, std::min<uint64_t>(file->size(), 64)), scope, on_pickle);
}

CheckpointPtr open_zip_within(const SourcePtr& file, uint64_t start, uint64_t size, Scope scope) {
  return in_file(file->label(), [&] {
    return std::make_shared<TorchFile>(*file, read_zip(file, start, size), scope);
  });
}

OutputFile lay_out_state_dict(std::span<const NamedValue> weights, const std::string& provenance) {
  pickle::Graph graph;
  graph.root = graph.add_ordered_dict();
  return fill_state_dict(graph, graph.root, weights, Loader::python, provenance);
}

OutputFile lay_out_weights(std::span<const NamedValue> weights, Loader loader,
                           const std::string& provenance,
                           const std::vector<std::string>& counters) {
  pickle::Graph graph;
  graph.root = graph.add_object(pickle::Kind::dict);
  for (const std::string& counter : counters) {
    graph.set_item(graph.root, counter, graph.add_integer(0));
  }
  const pickle::Id model =
      loader == Loader::python ? graph.add_ordered_dict() : graph.add_object(pickle::Kind::dict);
  graph.set_item(graph.root, "model", model);

  return fill_state_dict(graph, model, weights, loader, provenance);
}

}  // namespace ckavg::pytorch
