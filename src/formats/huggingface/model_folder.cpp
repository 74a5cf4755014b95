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
#include "formats/huggingface/folder_survey.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/side_files.h"
#include "io/input_file.h"
#include "model/provenance.h"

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

// With no index, only the names can tell that a shard is missing.
void check_shard_count(const fs::path& folder, const std::vector<std::string>& shards) {
  static const Pattern numbered(R"(.*-\d+-of-(\d+)\.[a-z]+)");
  const auto groups = numbered.match(shards.front());
  if (groups && parse_integer(groups->front()) != std::ssize(shards)) {
    fail(ErrorKind::corrupt, "{} has {}, but one is called {}. Did its save finish?",
         quote(folder.native()), count_of(shards.size(), "shard"), quote(shards.front()));
  }
}

class ModelFolder final : public Checkpoint {
 public:
  ModelFolder(const fs::path& folder, OpenShard open_shard)
      : Checkpoint(folder, Format::model_folder), sets_(find_weights(folder)) {
    std::vector<std::string> used;
    for (size_t set = 0; set < sets_.size(); ++set) {
      add_set(set, open_shard);
      if (!sets_[set].index.empty()) used.push_back(sets_[set].index);
      std::ranges::copy(sets_[set].shards, std::back_inserter(used));
    }
    side_files_ = find_side_files(folder, used);
    for (const auto* names : {&used, &side_files_.copied}) {
      for (const std::string& name : *names) files.push_back(folder / name);
    }
    metadata = read_metadata(folder);
    check_in_place();
  }

  [[nodiscard]] Weights weights(const std::vector<std::string>& keys) const override {
    return Checkpoint::weights(keys.empty() ? std::vector<std::string>{""} : keys);
  }

  [[nodiscard]] bool stores_ties() const override {
    return shards_.size() == 1 && shards_.front().checkpoint->stores_ties();
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout;
    for (const Shard& shard : shards_) {
      Changes share = changes;
      share.values = changes.values.subspan(shard.first_entry, shard.checkpoint->entries.size());
      share.keys = {};
      layout.files.push_back(std::move(shard.checkpoint->lay_out(share).files.front()));
      layout.files.back().name = shard.name;
    }
    for (size_t set = 0; set < sets_.size(); ++set) {
      if (!sets_[set].index.empty()) layout.files.push_back(lay_out_index(set, changes));
    }
    for (const std::string& name : side_files_.copied) {
      const fs::path file(name);
      if (changes.drop_optimizer && is_optimizer_file(file.filename().native())) continue;
      layout.files.push_back(changes.cast && is_config_of_cast_weights(file, changes)
                                 ? lay_out_config(name, *changes.cast)
                                 : OutputFile::copy_of(name, open_input(path / name)));
    }
    layout.diagnostics = side_files_.diagnostics();
    check_in_place();  // The side files were opened only now.
    return layout;
  }

 private:
  struct Shard {
    std::string name;
    size_t set;
    size_t first_entry;
    SourcePtr file;
    CheckpointPtr checkpoint;
  };

  void check_in_place() const {
    for (const Shard& shard : shards_) shard.file->check_in_place();
  }

  void add_set(size_t index, OpenShard open_shard) {
    WeightSet& set = sets_[index];
    WeightMap unseen;
    if (set.index.empty()) {
      check_shard_count(path, set.shards);
    } else {
      unseen = read_weight_map(path / set.index);
      std::set<std::string> names;
      for (const auto& [tensor, shard] : unseen) names.insert(fs::path(set.component) / shard);
      set.shards.assign(names.begin(), names.end());
    }
    const std::string prefix = set.component.empty() ? "" : set.component + '.';
    std::unordered_map<std::string_view, std::string_view> homes;
    for (const std::string& name : set.shards) {
      const SourcePtr file = open_input(path / name);
      shards_.push_back({name, index, entries.size(), file, open_shard(file, Scope::whole)});
      const Checkpoint& shard = *shards_.back().checkpoint;
      for (const Entry& entry : shard.entries) {
        if (const auto [home, is_new] = homes.emplace(entry.name, name); !is_new) {
          fail(ErrorKind::selection,
               "{} holds {} in both {} and {}. If it is a run, choose from it with --last N",
               quote(path.native()), quote(entry.name), quote(home->second), quote(name));
        }
        unseen.erase(entry.name);
        entries.push_back({prefix + entry.name, entry.data, entry.role, set.component.size(),
                           entry.fence == 0 ? 0 : prefix.size() + entry.fence});
      }
      diagnostics.add(shard.diagnostics);
    }
    if (!unseen.empty()) {
      fail(ErrorKind::corrupt, "{} lists {} in {}, but no shard holds it",
           quote((path / set.index).native()), quote(unseen.begin()->first),
           quote(unseen.begin()->second));
    }
  }

  // Edited as text, so that fields that we do not know stay exactly as they were.
  [[nodiscard]] OutputFile lay_out_index(size_t set, const Changes& changes) const {
    const std::string& name = sets_[set].index;
    if (!changes.cast) return OutputFile::copy_of(name, open_input(path / name));
    uint64_t total = 0;
    std::unordered_set<std::string> counted;
    for (const Shard& shard : shards_) {
      for (size_t i = 0; shard.set == set && i < shard.checkpoint->entries.size(); ++i) {
        const Entry& entry = entries[shard.first_entry + i];
        const ValuePtr& value = changes.values[shard.first_entry + i];
        if (entry.tensor() != nullptr && !counted.insert(entry.tensor()->identity()).second) {
          continue;
        }
        total += value ? value->bytes() : entry.bytes();
      }
    }
    return OutputFile::of_bytes(name, replace_json_values(read_small_file(path / name),
                                                          "total_size", std::to_string(total)));
  }

  [[nodiscard]] bool is_config_of_cast_weights(const fs::path& file, const Changes& changes) const {
    return file.filename() == "config.json" &&
           std::ranges::any_of(shards_, [&](const Shard& shard) {
             const auto values =
                 changes.values.subspan(shard.first_entry, shard.checkpoint->entries.size());
             return sets_[shard.set].component == file.parent_path() &&
                    std::ranges::count(values, nullptr) < std::ssize(values);
           });
  }

  [[nodiscard]] OutputFile lay_out_config(const std::string& name, DType dtype) const {
    read_json_object(path / name);  // Text that is not JSON cannot be edited safely.
    std::string text = read_small_file(path / name);
    for (const char* key : {"dtype", "torch_dtype"}) {
      text = replace_json_values(text, key, fmt::format("\"{}\"", name_of(dtype)));
    }
    return OutputFile::of_bytes(name, std::move(text));
  }

  std::vector<WeightSet> sets_;
  std::vector<Shard> shards_;
  SideFiles side_files_;
};

}  // namespace

bool recognises(const fs::path& folder) { return !find_weights(folder).empty(); }

CheckpointPtr open(const fs::path& folder, OpenShard open_shard) {
  return std::make_shared<ModelFolder>(folder, open_shard);
}

Metadata read_metadata(const fs::path& folder) {
  const fs::path state = folder / "trainer_state.json";
  return {std::make_shared<const Json>(is_file(state) ? read_json_object(state) : Json()),
          read_folder_provenance(folder)};
}

Layout lay_out_weights(std::span<const NamedValue> weights, uint64_t max_shard_size,
                       const std::string& provenance) {
  std::vector<std::vector<NamedValue>> shards(1);
  uint64_t filled = 0;
  uint64_t total = 0;
  for (const NamedValue& weight : weights) {
    if (filled > 0 && filled + weight.value->bytes() > max_shard_size) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(weight);
    filled += weight.value->bytes();
    total += weight.value->bytes();
  }

  Layout layout;
  WeightMap map;
  for (const std::vector<NamedValue>& shard : shards) {
    OutputFile& file = layout.files.emplace_back(safetensors::lay_out_weights(shard, provenance));
    file.name = shards.size() == 1 ? "model.safetensors"
                                   : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                 layout.files.size(), shards.size());
    for (const NamedValue& weight : shard) map[weight.name] = file.name;
  }
  if (shards.size() > 1) {
    const Json index = {{"metadata", {{"total_size", total}}}, {"weight_map", map}};
    layout.files.push_back(
        OutputFile::of_bytes("model.safetensors.index.json", index.dump(2) + '\n'));
  }
  return layout;
}

}  // namespace ckavg::huggingface
