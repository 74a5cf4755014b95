#include "parsers.h"

#include <array>

#include "average/engine.h"
#include "average/plan.h"
#include "codec/pickle.h"
#include "codec/zip.h"
#include "formats/dcp/metadata_file.h"
#include "formats/open.h"
#include "formats/tensorflow/bundle_index.h"
#include "formats/tensorflow/object_graph.h"
#include "formats/tensorflow/state_file.h"
#include "runs/ring_state.h"
#include "runs/score_store.h"
#include "select/facts.h"

namespace ckavg {
namespace {

SourcePtr source_of(std::string_view bytes) {
  return source_from_bytes("input", std::string(bytes));
}

void rewrite_pickle(std::string_view bytes) {
  const std::string written = pickle::write(pickle::read(bytes).graph);
  try {
    pickle::read(written);
  } catch (const Error& error) {
    throw std::logic_error(std::string("we cannot read what we wrote: ") + error.what());
  }
}

void read_zip(std::string_view bytes) {
  for (const RecordPtr& member : zip::read(source_of(bytes), 0, bytes.size()))
    (void)member->read(1U << 20U);
}

// All the way to the output, with a cast so that the donor is edited.
void average_file(std::string_view bytes) {
  const std::vector<CheckpointPtr> inputs(2, open_checkpoint_file(source_of(bytes)));
  read_facts("input", inputs.front()->metadata);
  const Plan plan = make_plan(inputs, 0, {.dtype = "float16"});
  Layout layout = inputs.front()->lay_out({plan.values, plan.weights.keys, true, plan.cast, ""});
  if (layout.size() > 1U << 20U) return;  // An expanded view can be as large as it likes.
  std::vector<char> output;
  run_engine(layout, Arithmetic::uniform(2),
             [&](const OutputFile& file) { return memory_sink(output, file.size); },
             {.threads = 1});
}

void read_bundle_index(std::string_view bytes) {
  const SourcePtr shard = source_of(std::string(4096, '\0'));
  tensorflow::read_variables(sstable::read(bytes),
                             [&](uint64_t, uint64_t) { return SourcePtr(shard); });
}

void walk_object_graph(std::string_view bytes) {
  const tensorflow::ObjectGraph graph(bytes);
  (void)graph.under("");
  (void)graph.trained();
}

void rewrite_distributed_metadata(std::string_view bytes) {
  const dcp::Index index = dcp::read_index(bytes);
  std::vector<bool> dropped(index.items.size());
  if (!dropped.empty()) dropped.back() = true;
  dcp::write_index(bytes, index, dropped);
}

constexpr auto kParsers = std::to_array<Parser>({
    {"pickle", rewrite_pickle},
    {"zip", read_zip},
    {"torch", average_file},
    {"legacy", average_file},
    {"safetensors", average_file},
    {"tensorflow_index", read_bundle_index},
    {"tensorflow_graph", walk_object_graph},
    {"tensorflow_state", [](std::string_view bytes) { tensorflow::parse_state(bytes); }},
    {"distributed", rewrite_distributed_metadata},
    {"ring",
     [](std::string_view bytes) {
       (void)RingState::parse(bytes, "/training/run").to_json("/training/run");
     }},
    {"scores", [](std::string_view bytes) { ScoreStore::parse(bytes); }},
});

}  // namespace

std::span<const Parser> parsers() { return kParsers; }

}  // namespace ckavg
