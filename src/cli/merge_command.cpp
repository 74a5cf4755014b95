#include "base/fail.h"
#include "ckavg/merge.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"

namespace ckavg::cli {
namespace {

void run_merge(const Arguments& arguments, Console& console) {
  if (arguments.paths.size() != 1)
    fail(ErrorKind::usage,
         "merge takes one mergekit file, as in: ckavg merge config.yml -o merged");
  const AverageOptions given = read_average_options(arguments, console);
  const MergeOptions options = {given.seed,   given.dtype,          given.for_inference,
                                given.format, given.max_shard_size, given.overwrite,
                                given.part,   given.dry_run,        given.run};
  report_average(merge(arguments.paths.front(), arguments.required("output"), options),
                 options.part, options.dry_run, console);
}

}  // namespace

Command merge_command() {
  OptionGroup output = output_group({{"o,output", "PATH", "The folder to write"}});
  std::erase_if(output.options,
                [](const Option& option) { return option.name == "drop-optimizer"; });
  return {{.name = "merge",
           .usage = "merge CONFIG.yml -o OUTPUT [OPTION...]",
           .summary = "Merge models as a mergekit file says.",
           .groups = {output, run_group({kSeedOption, kPartOption, kDryRunOption})},
           .examples = "  ckavg merge ties.yml -o merged\n"
                       "  ckavg merge ties.yml -o merged --dry-run\n"},
          run_merge};
}

}  // namespace ckavg::cli
