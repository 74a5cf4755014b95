#include "parsers.h"

#include <algorithm>
#include <array>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "codec/ocdbt.h"
#include "codec/pickle.h"
#include "codec/protobuf.h"
#include "codec/sstable.h"
#include "codec/yaml.h"
#include "codec/zip.h"
#include "commands/ring/ring_state.h"
#include "commands/search/score_store.h"
#include "engine/engine.h"
#include "formats/dcp/metadata_file.h"
#include "formats/open.h"
#include "formats/tensorflow/bundle_writer.h"
#include "formats/tensorflow/object_graph.h"
#include "formats/tensorflow/state_file.h"
#include "frameworks/profile.h"
#include "logs/readers.h"
#include "plan/plan.h"
#include "select/metric.h"
#include "select/scores.h"
#include "store/memory/memory_store.h"

namespace ckavg {
namespace {

SourcePtr source_of(std::string_view bytes) {
  return source_from_bytes("input", std::string(bytes));
}

// What we wrote must be read again, and then be written the same.
template <typename Rewrite>
void check_settles(std::string_view bytes, const Rewrite& rewrite) {
  const std::string written = rewrite(std::string(bytes));
  try {
    if (rewrite(written) != written) throw std::logic_error("it reads as other than we wrote it");
  } catch (const Error& error) {
    throw std::logic_error(std::string("we cannot read what we wrote: ") + error.what());
  }
}

void rewrite_pickle(std::string_view bytes) {
  check_settles(
      bytes, [](std::string text) { return pickle::write(pickle::read(std::move(text)).graph); });
}

void read_zip(std::string_view bytes) {
  zip::Reader zip(source_of(bytes), 0, bytes.size());
  for (const std::string_view name : zip.names()) (void)zip.find(name)->read();
}

// All the way to the output. `open` is given the scope.
template <typename Open>
void average(const Open& open, const AverageOptions& options) {
  const std::vector<CheckpointPtr> inputs = {open(Scope::whole), open(Scope::weights)};
  read_facts("input", inputs.front()->metadata);
  for (const Entry& entry : inputs.front()->entries) {
    // An expanded view can be as large as it likes.
    const auto is_large = [](const Tensor& part) { return part.bytes() > 1U << 16U; };
    if (std::ranges::any_of(entry.parts(), is_large)) return;
  }
  const Plan plan =
      make_plan(inputs, 0, resolve(options), std::make_shared<Arithmetic>(Arithmetic::uniform(2)));
  Layout layout =
      inputs.front()->lay_out({plan.values, plan.weights.keys, plan.cast.has_value(), plan.cast});
  if (layout.size() > 1U << 24U) return;
  std::deque<std::vector<char>> outputs;
  run_engine(layout,
             [&](const OutputFile& file) { return memory_sink(outputs.emplace_back(), file.size); },
             {.threads = 1});
}

// With a cast, and without the optimizer, so that the donor is edited.
void average_file(std::string_view bytes) {
  average([&](Scope scope) { return open_checkpoint_file(source_of(bytes), scope); },
          {.dtype = "float16"});
}

void average_without_casting(std::string_view bytes) {
  average([&](Scope scope) { return open_checkpoint_file(source_of(bytes), scope); }, {});
}

// The input is a folder's files one after another, each as "@@@", its name, a newline and its
// bytes.
std::map<std::string, std::string> files_in_input(std::string_view bytes) {
  std::map<std::string, std::string> files;
  for (size_t start = bytes.find("@@@"); start != std::string_view::npos;) {
    const size_t end = bytes.find("@@@", start + 3);
    const std::string_view file = bytes.substr(start + 3, end - start - 3);
    files[std::string(file.substr(0, std::min<size_t>(file.find('\n'), 100)))] =
        file.substr(file.find('\n') + 1);
    start = end;
  }
  return files;
}

void average_folder(std::string_view bytes) {
  MemoryStore store;
  for (const auto& [name, content] : files_in_input(bytes)) {
    std::vector<std::string> parts = split(name, '/');
    for (std::string& part : parts) part += is_one_of(part, {"", ".", ".."}) ? "x" : "";
    store.write("mem://in/" + join(parts, "/"), content);
  }
  average([](Scope scope) { return open_checkpoint("mem://in", scope); }, {});
}

// Gives an OCDBT envelope its right length and checksum, which no fuzzer would hit on.
std::string sealed_envelope(std::string envelope) {
  constexpr size_t kSmallest = 18;
  if (envelope.size() < kSmallest) return envelope;
  std::string length;
  put<uint64_t>(length, envelope.size());
  envelope.replace(4, length.size(), length).resize(envelope.size() - 4);
  put<uint32_t>(envelope, checksum(Crc::crc32c, envelope));
  return envelope;
}

void rewrite_ocdbt(std::string_view bytes) {
  std::map<std::string, std::string> files = files_in_input(bytes);
  const ocdbt::Table table = ocdbt::read(
      sealed_envelope(files[ocdbt::kManifestFile]), [&](const ocdbt::StoredValue& node) {
        return sealed_envelope(source_of(files[*node.file])->read(node.offset, node.size));
      });
  const ocdbt::WrittenTree written = ocdbt::write(table, "leaf");
  const ocdbt::Table again =
      ocdbt::read(written.manifest, [&](const ocdbt::StoredValue&) { return written.leaf; });
  if (again.size() != table.size() || ocdbt::write(again, "leaf").leaf != written.leaf)
    throw std::logic_error("the table has changed");
}

// Gives the block of a handle its right checksum, which no fuzzer would hit on, and returns it.
std::string seal_block(std::string& file, ByteReader& handle) {
  ByteReader in(file, "the table");
  in.take(protobuf::read_varint(handle));
  const size_t start = in.position();
  std::string block(in.take(protobuf::read_varint(handle)));
  in.take(1);
  std::string sum;
  put<uint32_t>(sum, sstable::mask(checksum(Crc::crc32c, in.since(start))));
  in.take(sum.size());
  file.replace(in.position() - sum.size(), sum.size(), sum);
  return block;
}

std::string sealed(std::string_view bytes) {
  std::string file(bytes);
  try {
    ByteReader footer(bytes.substr(bytes.size() - std::min<size_t>(bytes.size(), 48)),
                      "the footer");
    seal_block(file, footer);
    const std::string index = seal_block(file, footer);
    for (ByteReader in(index, "the index"); in.remaining() > 8;) {
      protobuf::read_varint(in);
      const uint64_t key_size = protobuf::read_varint(in);
      const uint64_t handle_size = protobuf::read_varint(in);
      in.take(key_size);
      ByteReader handle(in.take(handle_size), "a handle");
      seal_block(file, handle);
    }
  } catch (const Error&) {
    return file;  // Whatever is wrong with it is for the parser to find.
  }
  return file;
}

void rewrite_bundle_index(std::string_view bytes) {
  const sstable::Table table = sstable::read(sealed(bytes));
  if (sstable::read(sstable::write(table)) != table) {
    throw std::logic_error("the table has changed");
  }
  const SourcePtr shard = source_of(std::string(4096, '\0'));
  const auto variables =
      tensorflow::read_variables(table, [&](uint64_t, uint64_t) { return SourcePtr(shard); });
  tensorflow::BundleWriter writer("out", table);
  for (const tensorflow::Variable& variable : variables) writer.add(variable, nullptr);
  std::move(writer).finish();
}

void walk_object_graph(std::string_view bytes) {
  const tensorflow::ObjectGraph graph(bytes);
  (void)graph.under("");
  (void)graph.trained();
}

void rewrite_distributed_metadata(std::string_view bytes) {
  const dcp::Index index = dcp::read_index(std::string(bytes));
  std::vector<bool> dropped(index.items.size());
  if (!dropped.empty()) dropped.back() = true;
  dcp::write_index(std::string(bytes), index, dropped);
}

void rewrite_ring_state(std::string_view bytes) {
  check_settles(bytes, [](const std::string& text) { return RingState::parse(text).to_json(); });
}

// Gives each record of an event file its right checksums, which no fuzzer would hit on.
std::string with_sealed_events(std::string_view bytes) {
  std::string file;
  const auto add_sealed = [&](std::string_view part) {
    file += part;
    put<uint32_t>(file, sstable::mask(checksum(Crc::crc32c, part)));
  };
  for (ByteReader in(bytes, "the events"); in.remaining() > 0;) {
    const std::string_view length = in.take(8);
    in.take(4);
    add_sealed(length);
    add_sealed(in.take(ByteReader(length, "a length").read<uint64_t>()));
    in.take(4);
  }
  return file;
}

// All the way to the ranking of a run of two checkpoints. It is an error if they get no scores.
void rank_by_log(const std::string& name, std::string_view bytes) {
  MemoryStore store;
  store.write("mem://run/" + name, std::string(bytes));
  Run run;
  for (const int64_t step : {1, 2}) {
    run.members.push_back({.path = fmt::format("mem://run/{}.pt", step),
                           .name = {.kind = Name::Kind::numbered, .count = step},
                           .facts = {.profile = &unknown_framework()}});
  }
  add_scores(run, {.best = 1, .metric = "val_loss"});
  find_ranking(run, {&run.members.front(), &run.members.back()}, {}, std::nullopt);
}

void read_event_file(std::string_view bytes) {
  logs::read_events(source_of(bytes), [](const logs::Row& /*row*/) {});
  rank_by_log("events.out.tfevents.1", with_sealed_events(bytes));
}

constexpr auto kParsers = std::to_array<Parser>({
    {"pickle", rewrite_pickle},
    {"zip", read_zip},
    {"torch", average_file},
    {"legacy", average_file},
    {"safetensors", average_file},
    {"tensorflow_index", rewrite_bundle_index},
    {"tensorflow_graph", walk_object_graph},
    {"tensorflow_state", [](std::string_view bytes) { tensorflow::parse_state(bytes); }},
    {"distributed", rewrite_distributed_metadata},
    {"npz", average_file},
    {"nemo", average_file, 13},
    {"hdf5", average_without_casting, 5},
    {"ranks", average_folder, 23},
    {"ocdbt", rewrite_ocdbt},
    {"orbax", average_folder, 7},
    {"flax", average_file},
    {"yaml", [](std::string_view bytes) { parse_yaml(bytes); }},
    {"zip_of_files", average_without_casting, 3},
    {"events", read_event_file},
    {"table", [](std::string_view bytes) { rank_by_log("log.csv", bytes); }},
    {"json_log", [](std::string_view bytes) { rank_by_log("log.jsonl", bytes); }},
    {"text_log", [](std::string_view bytes) { rank_by_log("log.txt", bytes); }},
    {"ring", rewrite_ring_state},
    {"scores", [](std::string_view bytes) { ScoreStore::parse(bytes); }},
});

}  // namespace

std::span<const Parser> parsers() { return kParsers; }

}  // namespace ckavg
