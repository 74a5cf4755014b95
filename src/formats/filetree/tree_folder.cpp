// A folder that holds one save of a training, with the weights anywhere in it:
//
//   step_500/actor.pt, step_500/critic.pt, step_500/config.yaml
//   020000/policy/model.safetensors, 020000/state/optimizer.safetensors

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/filetree/tree.h"
#include "formats/open.h"
#include "formats/side_files.h"
#include "model/provenance.h"
#include "store/files.h"

namespace ckavg::tree {
namespace {

namespace fs = std::filesystem;

constexpr Format kFolderFormat = {.name = "folder"};

class TreeFolder final : public Tree {
 public:
  TreeFolder(const fs::path& folder, std::vector<Part> found)
      : Tree(folder, kFolderFormat, std::move(found)) {
    std::vector<std::string> used;
    for (const Part& part : parts()) {
      used.push_back(part.name);
      std::ranges::copy(part.checkpoint->files, std::back_inserter(files));
    }
    others_ = find_side_files(folder, used);
    for (const std::string& name : others_.copied) files.push_back(folder / name);
    metadata.provenance = read_folder_provenance(folder);
    config_folder = is_folder(main().path) ? main().path : main().path.parent_path();
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    Layout layout = lay_out_parts(changes);
    for (const std::string& name : others_.copied) {
      if (!changes.drop_optimizer || !is_optimizer_file(name))
        layout.files.push_back(copy_side_file(path, name));
    }
    layout.diagnostics.add(others_.diagnostics());
    return layout;
  }

 private:
  SideFiles others_;
};

bool is_named_as_weights(const fs::path& name) {
  return is_weight_file(name.filename().native()) ||
         is_one_of(name.extension().native(), {".pt", ".pth"});
}

// Appends to `names` the paths that may be checkpoints. Returns false if the folder has too many
// entries to be a single save.
bool list_parts(const fs::path& root, const fs::path& relative, std::vector<std::string>& names,
                size_t& entries_left) {
  static const Pattern never(R"((?i)\..*|.*\.(json|ya?ml|txt|md|log|csv|png|jpe?g|wav|mp4|py))");
  for (const std::string& name : list_folder(relative.empty() ? root : root / relative)) {
    if (entries_left-- == 0) return false;
    const fs::path path = root / relative / name;
    if (never.match(name)) continue;
    const bool is_empty = is_file(path) && status_of(path).version.size == 0;
    const bool is_only_optimizer = is_folder(path) && contains(lowercase(name), "optim");
    if (!is_only_optimizer &&
        (looks_like_checkpoint(path) || (is_empty && is_named_as_weights(name)))) {
      names.push_back(relative / name);
    } else if (is_folder(path) && std::distance(relative.begin(), relative.end()) < 2 &&
               !list_parts(root, relative / name, names, entries_left)) {
      return false;
    }
  }
  return true;
}

std::set<int64_t> numbers_in_name(const std::string& name) {
  static const Pattern digits(R"((\d{1,18}))");
  std::set<int64_t> numbers;
  for (const Pattern::Groups& found : digits.find_all(name))
    numbers.insert(parse_integer(found.front()).value_or(0));
  return numbers;
}

// Returns whether a name suggests one checkpoint of a run, and not a part of a single save: the
// name has a word such as "best" or "last", or a step number that the folder's name lacks.
bool is_named_as_one_of_a_run(const std::string& name, const fs::path& folder) {
  static const Pattern singled_out(R"((?i)(^|[^a-z])(best|last|latest|final)([^a-z]|$))");
  const std::string stem = fs::path(name).replace_extension();
  return singled_out.occurs_in(name) ||
         (has_step_in_name(stem) &&
          !std::ranges::includes(numbers_in_name(base_name(folder)), numbers_in_name(stem)));
}

// Returns null for a file that merely starts like a checkpoint, such as a zip of source code.
CheckpointPtr open_tree_part(const Probe& probe, const std::string& name, Scope scope) {
  const fs::path path = probe.path / name;
  try {
    return open_checkpoint(path, std::max(scope, Scope::weights), probe.opening);
  } catch (const Error& error) {
    if (is_failure_to_read(error) || is_named_as_weights(name) || is_folder(path)) throw;
    return nullptr;
  }
}

}  // namespace

CheckpointPtr open_folder(const Probe& probe, Scope scope) {
  constexpr size_t kMostParts = 600;
  std::vector<std::string> names;
  size_t entries_left = 3000;
  if (!list_parts(probe.path, "", names, entries_left) || names.size() > kMostParts) return nullptr;
  const bool is_output = probe.has(kProvenanceFile);
  // Plain arrays beside other checkpoints are samples or statistics, and are only copied.
  const auto is_data = [](const std::string& name) { return name.ends_with(".npz"); };
  if (!std::ranges::all_of(names, is_data)) std::erase_if(names, is_data);

  std::vector<Part> parts;
  for (const std::string& name : names) {
    const bool may_be_of_a_run = !is_output && is_named_as_one_of_a_run(name, probe.path);
    Part part{name};
    try {
      part.checkpoint = open_tree_part(probe, name, scope);
    } catch (const Error& error) {
      if (may_be_of_a_run && !is_no_fault_of_the_file(error)) return nullptr;
      throw;
    }
    if (!part.checkpoint) continue;
    if (may_be_of_a_run && part.has_weights()) return nullptr;
    parts.push_back(std::move(part));
  }
  if (std::ranges::none_of(parts, &Part::has_weights)) return nullptr;
  return std::make_shared<TreeFolder>(probe.path, std::move(parts));
}

}  // namespace ckavg::tree
