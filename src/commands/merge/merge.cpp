#include "ckavg/merge.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/job.h"
#include "commands/average/parts.h"
#include "commands/merge/mergekit_file.h"
#include "frameworks/meaning.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

Recipe recipe_for_file(const mergekit::File& file, const MergeOptions& options) {
  AverageOptions average{.dtype = options.dtype.empty() ? file.dtype : options.dtype,
                         .format = options.format,
                         .max_shard_size = options.max_shard_size,
                         .overwrite = options.overwrite,
                         .part = options.part,
                         .dry_run = options.dry_run,
                         .run = options.run,
                         .base = file.base,
                         .method = file.method,
                         .seed = options.seed,
                         .for_inference = options.for_inference};
  if (average.dtype.starts_with("torch.")) average.dtype.erase(0, average.dtype.find('.') + 1);
  Recipe recipe = resolve(average);
  recipe.merging.script = file.script;
  recipe.warnings.add(file.warnings);
  return recipe;
}

// Throws unless a slice that ends at layer `end` covers the whole model.
void check_slice(const fs::path& config, int64_t end, const Checkpoint& base) {
  const Json settings = read_json_if_sound(folder_of(base) / "config.json");
  for (const char* key : {"num_hidden_layers", "n_layer", "n_layers", "num_layers",
                          "text_config/num_hidden_layers"}) {
    const std::optional<int64_t> layers = integer_at(settings, key);
    if (layers == end) return;
    if (!layers) continue;
    fail(ErrorKind::unsupported,
         "{} has slices with a layer_range that ends at {}, but the model has {} layers. ckavg "
         "merges only whole models",
         quote(config.native()), end, *layers);
  }
  fail(ErrorKind::unsupported,
       "{} has slices, and no config says how many layers {} has. List the models under models",
       quote(config.native()), quote(base.path.native()));
}

// Warns of each filter that matches no tensor. mergekit silently ignores such a filter, and users
// often mistake filters, which are substrings, for regular expressions.
Diagnostics check_filters(const std::vector<std::string>& filters, const AverageResult& result) {
  Diagnostics found;
  for (const std::string& filter : filters) {
    const auto has_match = [&](const TensorMix& mix) {
      return std::ranges::any_of(mix.names,
                                 [&](const std::string& name) { return contains(name, filter); });
    };
    if (std::ranges::none_of(result.mixes, has_match))
      found.add(
          Code::unmatched_pattern,
          "the filter {} is not part of any tensor's name. A filter is plain text, not a pattern",
          quote(filter));
  }
  return found;
}

}  // namespace

AverageResult merge(const fs::path& config, const fs::path& output, const MergeOptions& options) {
  const StoreScope scope(options.run);
  check_named(output);
  const mergekit::File file = mergekit::read_file(config);
  const Recipe recipe = recipe_for_file(file, options);
  if (is_within(config, output))
    fail(ErrorKind::usage, "the output {} would replace {}", quote(output.native()),
         quote(config.native()));
  Job job(choose_inputs(file.inputs, recipe), recipe, output);
  if (file.layers) check_slice(config, *file.layers, job.donor());
  job.report(check_filters(file.filters, job.result()));
  return options.part ? write_part(job, output) : job.publish(output);
}

}  // namespace ckavg
