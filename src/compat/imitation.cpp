#include "compat/imitation.h"

#include "base/fail.h"
#include "commands/average/job.h"
#include "commands/average/option_checks.h"
#include "commands/average/parts.h"
#include "compat/thumt.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const Imitation& imitation) {
  const StoreScope scope(options.run);
  check_options(options);
  check_named(output);
  if (imitation.thumt_layout && options.format != OutputFormat::same) {
    fail(ErrorKind::usage, "--format does not go with THUMT's flags");
  }
  const bool in_series = imitation.series && options.fixed_inputs.empty();
  Job job(in_series ? choose_in_series(inputs, options.selection, *imitation.series)
                    : choose_inputs(inputs, options),
          options, output,
          {.writer = imitation.thumt_layout ? thumt_writer : nullptr,
           .leaves_ema = imitation.fairseq_flags});
  return options.part ? write_part(job, output, options) : job.publish(output);
}

}  // namespace ckavg
