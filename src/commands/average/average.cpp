#include "ckavg/average.h"

#include "commands/average/job.h"
#include "commands/average/parts.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options) {
  const StoreScope scope(options.run);
  const Recipe recipe = resolve(options);
  check_named(output);
  Job job(choose_inputs(inputs, recipe), recipe, output);
  return options.part ? write_part(job, output) : job.publish(output);
}

}  // namespace ckavg
