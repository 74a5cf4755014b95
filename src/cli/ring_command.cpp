#include "base/text.h"
#include "ckavg/ring.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"

namespace ckavg::cli {
namespace {

void run_ring(const Arguments& arguments, Console& console) {
  arguments.at_most_one({"window", "running"});
  const RingOptions options{
      .save_dir = arguments.required("save-dir"),
      .window = arguments.has("running") ? 1 : arguments.required_integer("window"),
      .max_checkpoints_kept = arguments.integer("max-checkpoints-kept").value_or(-1),
      .prune_inputs = arguments.has("prune-inputs"),
      .average = read_average_options(arguments, console),
      .running = arguments.text("running").value_or("")};
  const bool at_end = is_one_of(arguments.required("offset"), {"None", "end"});
  const int64_t epoch = arguments.required_integer("epoch");
  report(ring(arguments.paths, epoch, at_end ? std::nullopt : arguments.integer("offset"), options),
         true, console);
}

}  // namespace

Command ring_command() {
  return {
      {.name = "ring",
       .usage = "ring CHECKPOINT... --save-dir DIR --window N --epoch E --offset O [OPTION...]",
       .summary = "Save one periodic average, called by a training loop.",
       .groups = {ring_group({{"epoch", "E", "The epoch, for the average's name and its order"},
                              {"offset", "O", "The batch within the epoch, or None at its end"},
                              {"prune-inputs", "",
                               "Delete checkpoints beyond both the window and the kept count"}}),
                  selection_group(), content_group(), merge_group(), output_group({}),
                  run_group({})},
       .examples =
           "  ckavg ring checkpoint3_500.pt --save-dir out --window 5 --epoch 3 --offset 500\n"},
      run_ring};
}

}  // namespace ckavg::cli
