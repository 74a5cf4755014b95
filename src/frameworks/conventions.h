// What most training scripts do, whatever their framework.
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

/// The step, the epoch and the metrics under their usual keys.
Facts conventional_facts(const Json& state);

/// Fills in `Facts::numbers` and `Facts::counter`.
void add_unconventional_facts(const Json& state, Facts& facts);

/// The numbers in nested mappings, by their paths. Lists and configs are left out.
std::map<std::string, double> numbers_in(const Json& state);

/// Whether a key says that its number counts steps or epochs, as "stats/num_updates" does.
bool names_progress(std::string_view key);

/// The same, or whether the key names a metric or the learning rate.
bool names_progress_or_score(std::string_view key);

/// Whether a key leads to settings, as "args" and "model_config" do.
bool names_config(std::string_view key);

/// Whether a file's name says that it holds settings or a vocabulary, and so no scores.
bool describes_model(std::string_view file_name);

/// A finite number, also if it is stored as text, as all of safetensors' metadata is.
std::optional<double> stored_number(const Json& state, std::string_view path);

/// The values at `paths`, for `Facts::settings`.
std::string settings_at(const Json& state, std::initializer_list<std::string_view> paths);

/// The iteration that a run's latest_checkpointed_iteration.txt names, as Megatron and verl write.
std::optional<int64_t> tracked_iteration(const std::filesystem::path& run);

/// Whether trainers keep the checkpoints in a subfolder of this name, below what users call the
/// run.
bool is_checkpoints_folder(std::string_view name);

/// Whether a file of a run is a log or the like, although there are numbers in its name.
bool is_ordinary_file(std::string_view name);

/// Whether files with this suffix hold predictions or features as often as weights.
bool is_data_suffix(std::string_view suffix);

/// Whether a file with this suffix is nearly always a checkpoint, so that one which does not open
/// is damaged and not a stray.
bool is_checkpoint_suffix(std::string_view suffix);

}  // namespace ckavg
