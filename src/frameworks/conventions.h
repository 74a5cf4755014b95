// The keys and file names that most training scripts use, whatever their framework.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "codec/json.h"
#include "frameworks/facts.h"

namespace ckavg {

/// Returns the step, the epoch and the metrics that `state` holds under the usual keys.
Facts conventional_facts(const Json& state);

/// Fills in `Facts::numbers` and `Facts::counter`.
void add_unconventional_facts(const Json& state, Facts& facts);

/// Returns the numbers in nested mappings, by path. Skips lists and configs.
std::map<std::string, double> numbers_in(const Json& state);

/// Whether a key says that its number counts steps or epochs, as "stats/num_updates" does.
bool names_progress(std::string_view key);

/// Whether a key names a count of steps or epochs, a metric, or the learning rate.
bool names_progress_or_score(std::string_view key);

/// Whether a key leads to settings, as "args" and "model_config" do.
bool names_config(std::string_view key);

/// Whether a file's name says that it holds settings or a vocabulary, and so no scores.
bool describes_model(std::string_view file_name);

/// Returns the finite number at `path`, even if it is stored as text, as all of safetensors'
/// metadata is.
std::optional<double> stored_number(const Json& state, std::string_view path);

/// Returns the values at `paths` as text, for `Facts::settings`.
std::string settings_at(const Json& state, std::initializer_list<std::string_view> paths);

/// Returns the iteration in the run's latest_checkpointed_iteration.txt, which Megatron and verl
/// write.
std::optional<int64_t> tracked_iteration(const std::filesystem::path& run);

/// Whether `name` is a usual name for a run's subfolder of checkpoints, such as "ckpts".
bool is_checkpoints_folder(std::string_view name);

/// Whether a file is hidden or is a TensorBoard log, and so is not a checkpoint even if its name
/// has numbers.
bool is_ordinary_file(std::string_view name);

/// Whether files with this suffix hold predictions or features as often as weights.
bool is_data_suffix(std::string_view suffix);

/// Whether a file with this suffix is nearly always a checkpoint. Such a file that does not open is
/// reported as damaged, instead of being ignored.
bool is_checkpoint_suffix(std::string_view suffix);

}  // namespace ckavg
