#include "formats/huggingface/model_folder.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/huggingface/config_edits.h"
#include "formats/huggingface/folder_survey.h"
#include "formats/open.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg::huggingface {
namespace {

namespace fs = std::filesystem;

// Tensor names to shard names.
using WeightMap = std::map<std::string, std::string>;

WeightMap read_weight_map(const fs::path& index) {
  const Json content = read_json_object(index);
  const Json& listed = at_path(content, "weight_map");
  if (!listed.is_object() || listed.empty() || !std::ranges::all_of(listed, &Json::is_string)) {
    fail(ErrorKind::corrupt, "{} has no weight_map of tensor names to file names",
         quote(index.native()));
  }
  auto map = listed.get<WeightMap>();
  for (auto& [tensor, shard] : map) {
    const fs::path normal = fs::path(shard).lexically_normal();
    if (!normal.has_filename() || normal.is_absolute() || *normal.begin() == ".." ||
        normal == "." || shard.find('\0') != std::string::npos) {
      fail(ErrorKind::corrupt, "{} puts {} in {}, which is not a file in its folder",
           quote(index.native()), quote(tensor), quote(shard));
    }
    shard = normal.string();
  }
  return map;
}

// Without an index, only names such as "model-00001-of-00003" can show that a shard is missing.
void check_shard_count(const fs::path& folder, const std::vector<std::string>& shards) {
  static const Pattern numbered(R"(.*-\d+-of-(\d+)\.[a-z]+)");
  const auto groups = numbered.match(shards.front());
  if (groups && parse_integer(groups->front()) != std::ssize(shards)) {
    fail(ErrorKind::corrupt, "{} has {}, but one is called {}. Did its save finish?",
         quote(folder.native()), count_of(shards.size(), "shard"), quote(shards.front()));
  }
}

Metadata read_metadata(const fs::path& folder) {
  return {.provenance = read_folder_provenance(folder), .format = kFormat.name};
}

class ModelFolder final : public Checkpoint {
 public:
  ModelFolder(const fs::path& folder, const std::vector<std::string>& claimed)
      : Checkpoint(folder, kFormat), sets_(find_weights(folder)) {
    std::vector<std::string> used;
    for (WeightSet& set : sets_) {
      add_set(set);
      if (!set.index.empty()) used.push_back(set.index);
      std::ranges::copy(set.shards, std::back_inserter(used));
    }
    std::vector<std::string> not_others = claimed;
    std::ranges::copy(used, std::back_inserter(not_others));
    others_ = find_side_files(folder, not_others);
    inner_checkpoints = others_.checkpoints;
    for (const std::string& name : others_.copied) add_side_file(name, false);
    for (const std::string& name : others_.stale) add_side_file(name, true);
    for (const auto* names : {&used, &others_.copied}) {
      for (const std::string& name : *names) files.push_back(folder / name);
    }
    metadata = read_metadata(folder);
    config_folder = folder;
    check_in_place();
  }

  [[nodiscard]] bool knows_its_model() const override { return true; }

  [[nodiscard]] bool stores_ties() const override {
    return shards_.size() == side_files.size() + 1 && shards_.front().checkpoint->stores_ties();
  }

  [[nodiscard]] bool allows_new_shapes() const override {
    return std::ranges::all_of(shards_, [](const Shard& shard) {
      return shard.set == nullptr || shard.checkpoint->allows_new_shapes();
    });
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout;
    std::set<std::string> written;
    for (const Shard& shard : shards_) {
      if (shard.set == nullptr && !is_averaged(shard, changes)) continue;
      Changes share = changes;
      share.values = values_of(shard, changes);
      share.keys = {};
      share.optimizer_keys = keys_within(changes.optimizer_keys, shard.name);
      layout.files.push_back(std::move(shard.checkpoint->lay_out(share).files.front()));
      layout.files.back().name = shard.name;
      written.insert(shard.name);
    }
    for (const WeightSet& set : sets_) {
      if (!set.index.empty()) layout.files.push_back(lay_out_index(set, changes));
    }
    for (const std::string& name : others_.copied) {
      const fs::path file(name);
      const bool is_dropped =
          (changes.drop_optimizer && is_optimizer_file(name)) || changes.drops(name);
      if (is_dropped || written.contains(name)) continue;
      layout.files.push_back(file.filename() == "config.json" ? lay_out_config(name, changes)
                                                              : copy_side_file(path, name));
    }

    SideFiles left_out = others_;
    left_out.stale.clear();
    for (const std::string& name : others_.stale) {
      if (is_index_of_written_shards(name, written)) {
        layout.files.push_back(copy_side_file(path, name));
      } else if (!written.contains(name) && !changes.drops(name)) {
        left_out.stale.push_back(name);
      }
    }
    layout.diagnostics = left_out.diagnostics();
    layout.diagnostics.add(unread_side_files_);
    check_in_place();  // Check again, because copying has only just opened the side files.
    return layout;
  }

 private:
  struct Shard {
    std::string name;
    const WeightSet* set;  // Null for a side file.
    size_t first_entry;
    SourcePtr file;
    CheckpointPtr checkpoint;
  };

  void check_in_place() const {
    for_each_waiting(shards_.size(), [&](size_t i) { shards_[i].file->check_in_place(); });
  }

  void add_shard(Shard shard, const std::string& prefix, Segment::Kind kind) {
    for (Entry entry : shard.checkpoint->entries) {
      if (!prefix.empty()) {
        entry.name = entry.name.empty() ? prefix : prefix + '.' + entry.name;
        entry.path = inside({kind, prefix.size()}, entry.path);
      }
      entries.push_back(std::move(entry));
    }
    diagnostics.add(shard.checkpoint->diagnostics);
    shards_.push_back(std::move(shard));
  }

  void add_set(WeightSet& set) {
    WeightMap unseen;
    if (set.index.empty()) {
      check_shard_count(path, set.shards);
    } else {
      unseen = read_weight_map(path / set.index);
      std::set<std::string> names;
      for (const auto& [tensor, shard] : unseen) names.insert(fs::path(set.component) / shard);
      set.shards.assign(names.begin(), names.end());
    }
    std::unordered_map<std::string_view, std::string_view> homes;
    std::vector<SourcePtr> sources(set.shards.size());
    std::vector<CheckpointPtr> opened(set.shards.size());
    for_each_waiting(set.shards.size(), [&](size_t i) {
      sources[i] = open_input(path / set.shards[i]);
      opened[i] = open_checkpoint_file(sources[i]);
    });
    for (size_t i = 0; i < set.shards.size(); ++i) {
      const std::string& name = set.shards[i];
      add_shard({name, &set, entries.size(), sources[i], opened[i]}, set.component,
                Segment::Kind::component);
      for (const Entry& entry : shards_.back().checkpoint->entries) {
        if (const auto [home, is_new] = homes.emplace(entry.name, name); !is_new) {
          fail(ErrorKind::selection,
               "{} holds {} in both {} and {}. If it is a run, choose from it with --last N",
               quote(path.native()), quote(entry.name), quote(home->second), quote(name));
        }
        unseen.erase(entry.name);
      }
    }
    if (!unseen.empty()) {
      fail(ErrorKind::corrupt, "{} lists {} in {}, but no shard holds it",
           quote((path / set.index).native()), quote(unseen.begin()->first),
           quote(unseen.begin()->second));
    }
  }

  void add_side_file(const std::string& name, bool is_stale) {
    if (is_optimizer_file(name)) {
      optimizer_file_bytes += open_input(path / name)->size();
    }
    if (is_stale && is_second_copy(path / name)) return;
    Diagnostics unread;
    CheckpointPtr opened = open_side_weights(path, name, unread);
    if (!is_stale) unread_side_files_.add(unread);  // A stale file is reported as left out instead.
    if (!opened) return;
    add_shard({name, nullptr, entries.size(), open_input(path / name), std::move(opened)}, name,
              Segment::Kind::file);
    side_files.push_back({.key = name, .needs_averaging = is_stale});
    if (is_stale) files.push_back(path / name);
  }

  static std::span<const ValuePtr> values_of(const Shard& shard, const Changes& changes) {
    return changes.values.subspan(shard.first_entry, shard.checkpoint->entries.size());
  }

  static bool is_averaged(const Shard& shard, const Changes& changes) {
    return std::ranges::any_of(values_of(shard, changes),
                               [](const ValuePtr& value) { return value != nullptr; });
  }

  // Whether `name` is a variant's index, all of whose shards are among `written`.
  [[nodiscard]] bool is_index_of_written_shards(const fs::path& name,
                                                const std::set<std::string>& written) const {
    if (name.extension() != ".json") return false;
    try {
      return std::ranges::all_of(read_weight_map(path / name), [&](const auto& item) {
        return written.contains(name.parent_path() / item.second);
      });
    } catch (const Error& error) {
      if (is_failure_to_read(error)) throw;
      return false;
    }
  }

  [[nodiscard]] OutputFile lay_out_index(const WeightSet& set, const Changes& changes) const {
    bool is_resized = changes.cast.has_value();
    uint64_t total = 0;
    std::unordered_set<std::string> counted;
    for (const Shard& shard : shards_) {
      for (size_t i = 0; shard.set == &set && i < shard.checkpoint->entries.size(); ++i) {
        const Entry& entry = entries[shard.first_entry + i];
        const ValuePtr& value = changes.values[shard.first_entry + i];
        if (entry.tensor() != nullptr && !counted.insert(entry.tensor()->identity()).second) {
          continue;
        }
        total += value ? value->bytes() : entry.bytes();
        is_resized = is_resized || (value && value->bytes() != entry.bytes());
      }
    }
    if (!is_resized) return copy_side_file(path, set.index);
    return OutputFile::of_bytes(set.index,
                                with_total_size(read_small_file(path / set.index), total));
  }

  // Whether the head and the embedding are one tensor in the donor, and two in the output.
  static bool unties_head(const Shard& shard, const Changes& changes) {
    static const Pattern head(
        R"((.*\.)?(lm_head|embed_out|proj_out|predictions\.decoder|lm_head\.decoder)\.weight)");
    const std::vector<Entry>& own = shard.checkpoint->entries;
    const std::span<const ValuePtr> values = values_of(shard, changes);
    if (!shard.checkpoint->stores_ties()) return false;
    std::unordered_map<std::string, size_t> first_names;  // By identity.
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i].tensor() == nullptr) continue;
      const size_t twin = first_names.emplace(own[i].tensor()->identity(), i).first->second;
      if (values[i] != values[twin] && (head.match(own[i].name) || head.match(own[twin].name))) {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] OutputFile lay_out_config(const std::string& name, const Changes& changes) const {
    bool is_cast = false;
    bool is_untied = false;
    for (const Shard& shard : shards_) {
      if (shard.set == nullptr || shard.set->component != fs::path(name).parent_path()) continue;
      is_cast = is_cast || (changes.cast && is_averaged(shard, changes));
      is_untied = is_untied || unties_head(shard, changes);
    }
    if (!is_cast && !is_untied) return copy_side_file(path, name);
    read_json_object(path / name);  // Text that is not JSON cannot be edited safely.
    std::string text = read_small_file(path / name);
    if (is_cast) text = with_dtype(text, *changes.cast);
    if (is_untied) text = with_untied_head(text);
    return OutputFile::of_bytes(name, std::move(text));
  }

  std::vector<WeightSet> sets_;
  std::vector<Shard> shards_;  // The model's shards, then the side files that hold weights.
  SideFiles others_;
  Diagnostics unread_side_files_;
};

}  // namespace

const Driver kDriver = {
    .recognises =
        [](const Probe& probe) { return probe.is_folder && !find_weights(probe.path).empty(); },
    .open = [](const Probe& probe, Scope /*scope*/) -> CheckpointPtr {
      return open_without(probe.path, {});
    },
    .read_metadata = [](const Probe& probe) { return read_metadata(probe.path); }};

CheckpointPtr open_without(const fs::path& folder, const std::vector<std::string>& claimed) {
  return std::make_shared<ModelFolder>(folder, claimed);
}

}  // namespace ckavg::huggingface
