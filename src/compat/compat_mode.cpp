#include "compat/compat_mode.h"

#include "base/fail.h"
#include "commands/average/job.h"
#include "commands/average/option_checks.h"
#include "commands/average/parts.h"
#include "compat/thumt.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const CompatMode& mode) {
  const StoreScope scope(options.run);
  check_options(options);
  check_named(output);
  if (mode.thumt_layout && options.format != OutputFormat::same) {
    fail(ErrorKind::usage, "--format does not go with THUMT's flags");
  }
  const bool in_series = mode.series && options.fixed_inputs.empty();
  Job job(in_series ? choose_in_series(inputs, options.selection, *mode.series)
                    : choose_inputs(inputs, options),
          options, output,
          {.writer = mode.thumt_layout ? thumt_writer : nullptr, .leaves_ema = mode.fairseq_flags});
  return options.part ? write_part(job, output, options) : job.publish(output);
}

}  // namespace ckavg
