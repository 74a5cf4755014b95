#include "base/fail.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"

namespace ckavg::cli {
namespace {

void run_commit(const Arguments& arguments, Console& console) {
  if (!arguments.paths.empty()) fail(ErrorKind::usage, "commit takes no inputs, only -o OUTPUT");
  report(commit(arguments.required("output"), read_run_options(arguments, console)), true, console);
}

}  // namespace

Command commit_command() {
  return {
      {.name = "commit",
       .usage = "commit -o OUTPUT [OPTION...]",
       .summary = "Publish the parts that several machines wrote with --part.",
       .groups = {report_group({{"o,output", "PATH", "The output that the parts were given"},
                                {"q,quiet", "", "Print only the result, warnings and errors"},
                                {"no-fsync", "", "Do not wait for the output to reach the disk"},
                                kStrictOption,
                                kAllowOption})},
       .examples = "  ckavg commit -o average\n"},
      run_commit};
}

}  // namespace ckavg::cli
