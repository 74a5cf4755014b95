#include "ckavg/average.h"

#include "commands/average/job.h"
#include "commands/average/option_checks.h"
#include "commands/average/parts.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options) {
  const StoreScope scope(options.run);
  check_options(options);
  check_named(output);
  Job job(choose_inputs(inputs, options), options, output);
  return options.part ? write_part(job, output, options) : job.publish(output);
}

}  // namespace ckavg
