#include "compat/compat_mode.h"

#include "commands/average/job.h"
#include "commands/average/parts.h"
#include "commands/average/streaming.h"
#include "compat/thumt.h"

namespace ckavg {
namespace {

Recipe in_mode(Recipe recipe, const CompatMode& mode) {
  recipe.tensors.leaves_ema = mode.fairseq_flags;
  recipe.tensors.imitates_tool = mode.fairseq_flags || mode.thumt_layout || mode.series;
  return recipe;
}

Choice choose_in_mode(const std::vector<std::filesystem::path>& inputs,
                      const AverageOptions& options, const Recipe& recipe, const CompatMode& mode) {
  return mode.series && options.fixed_inputs.empty()
             ? choose_in_series(inputs, options.selection, *mode.series)
             : choose_inputs(inputs, recipe);
}

}  // namespace

AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options,
                      const CompatMode& mode) {
  const StoreScope scope(options.run);
  const Recipe recipe = in_mode(
      resolve(options, mode.thumt_layout ? OptionNames{"THUMT's flags"} : OptionNames()), mode);
  check_named(output);
  Job job(choose_in_mode(inputs, options, recipe, mode), recipe, output,
          mode.thumt_layout ? thumt_writer : nullptr);
  return options.part ? write_part(job, output) : job.publish(output);
}

AverageResult read_weights(const std::vector<std::filesystem::path>& inputs, WeightSink& sink,
                           const AverageOptions& options, const CompatMode& mode) {
  const StoreScope scope(options.run);
  const Recipe recipe = in_mode(resolve_for_sink(options), mode);
  return stream_weights(choose_in_mode(inputs, options, recipe, mode), recipe, sink);
}

}  // namespace ckavg
