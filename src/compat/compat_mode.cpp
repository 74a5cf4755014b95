#include "compat/compat_mode.h"

#include "commands/average/job.h"
#include "commands/average/parts.h"
#include "compat/thumt.h"

namespace ckavg {

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const CompatMode& mode) {
  const StoreScope scope(options.run);
  Recipe recipe =
      resolve(options, mode.thumt_layout ? OptionNames{"THUMT's flags"} : OptionNames());
  recipe.tensors.leaves_ema = mode.fairseq_flags;
  recipe.tensors.imitates_tool = mode.fairseq_flags || mode.thumt_layout || mode.series;
  check_named(output);
  const bool in_series = mode.series && options.fixed_inputs.empty();
  Job job(in_series ? choose_in_series(inputs, options.selection, *mode.series)
                    : choose_inputs(inputs, recipe),
          recipe, output, mode.thumt_layout ? thumt_writer : nullptr);
  return options.part ? write_part(job, output) : job.publish(output);
}

}  // namespace ckavg
