#include "ckavg/average.h"

#include "average/job.h"
#include "average/parts.h"
#include "base/fail.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options) {
  check_options(options);
  if (output.empty()) fail(ErrorKind::usage, "no output is named: give -o OUTPUT");
  Job job(choose_inputs(inputs, options), options);
  return options.part ? write_part(job, output, options) : job.publish(output);
}

}  // namespace ckavg
