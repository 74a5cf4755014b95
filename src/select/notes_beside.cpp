#include "select/notes_beside.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "model/provenance.h"
#include "select/names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool is_note(const fs::path& name) {
  return is_one_of(lowercase(name.extension().native()), {".json", ".yaml", ".yml"}) &&
         !describes_model(name.native()) && name != kProvenanceFile &&
         !name.native().starts_with('.');
}

Json read_note(const fs::path& file) {
  constexpr uint64_t kLargest = uint64_t{1} << 20U;
  if (!is_file(file) || status_of(file).version.size > kLargest) return {};
  try {
    if (!is_note(file.filename())) {
      const Metadata metadata = read_metadata(file);
      return metadata.state ? *metadata.state : Json();
    }
    const bool is_json = lowercase(file.extension().native()) == ".json";
    return is_json ? read_json_object(file) : read_yaml_mapping(file);
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return {};
  }
}

void add_notes_within(const fs::path& folder, int depth, std::vector<fs::path>& files) {
  for (const Listed& item : store_of(folder).list(folder)) {
    if (item.is_folder && depth > 0) add_notes_within(folder / item.name, depth - 1, files);
    // A trainer may also pickle its progress, in a small file of its own.
    const bool may_be_state = is_one_of(fs::path(item.name).extension().native(), {".pt", ".pth"});
    if (!item.is_folder && (is_note(item.name) || may_be_state))
      files.push_back(folder / item.name);
  }
}

// Indexes the notes in one folder by file stem, and by the numbers in their names.
class NoteIndex {
 public:
  explicit NoteIndex(const fs::path& folder) {
    std::vector<fs::path> files;
    std::vector<std::string> stems;
    for (const std::string& name : list_folder(folder.empty() ? "." : folder)) {
      if (!is_note(name)) continue;
      files.push_back(folder / name);
      stems.push_back(fs::path(name).stem());
      by_stem_.emplace(stems.back(), files.back());
    }
    const std::vector<Name> names = read_names(stems);
    for (size_t i = 0; i < names.size(); ++i) {
      if (names[i].kind == Name::Kind::numbered)
        by_numbers_.emplace(names[i].order, std::pair(names[i], files[i]));
    }
  }

  void add_notes_of(const Member& member, std::vector<fs::path>& files) const {
    const size_t before = files.size();
    for (const fs::path& stem : {member.path.filename(), member.path.stem()}) {
      const auto [first, last] = by_stem_.equal_range(stem);
      for (auto note = first; note != last; ++note) files.push_back(note->second);
    }
    if (files.size() > before || !member.is_numbered()) return;
    const Name& own = member.name;
    const auto [first, last] = by_numbers_.equal_range(own.order);
    for (auto note = first; note != last; ++note) {
      const auto& [name, file] = note->second;
      // "eval_step_3.json" is not about "epoch_3.pt", and "fold1_3.json" not about "fold0_3.pt".
      const bool counts_otherwise =
          (name.step && own.epoch && !own.step) || (name.epoch && own.step && !own.epoch);
      const bool is_of_other_series = !own.identity.empty() && name.identity != own.identity;
      if (!counts_otherwise && !is_of_other_series) files.push_back(file);
    }
  }

 private:
  std::multimap<std::string, fs::path> by_stem_;
  std::multimap<std::vector<double>, std::pair<Name, fs::path>> by_numbers_;
};

}  // namespace

std::map<std::string, FoundScores> read_notes_beside(std::span<Member* const> members) {
  std::map<std::string, FoundScores> found;
  std::map<fs::path, NoteIndex> indexes;
  for (const Member* member : members) {
    std::vector<fs::path> files;
    std::set<std::string> disputed;
    const fs::path own = member->tree.empty() ? member->path : member->tree;
    if (is_folder(own)) add_notes_within(own, 1, files);
    const fs::path folder = own.parent_path();
    if (is_folder(folder.empty() ? "." : folder))
      indexes.try_emplace(folder, folder).first->second.add_notes_of(*member, files);
    for (const fs::path& file : files) {
      for (const auto& [key, value] : numbers_in(read_note(file))) {
        const FoundScore score{value, fmt::format("{} in {}", quote(key), quote(file.native()))};
        const auto [known, is_new] = found[key].emplace(member, score);
        if (!is_new && !agree_as_scores(known->second.value, value)) disputed.insert(key);
      }
    }
    // Two files that disagree, such as "train_3.json" and "val_3.json", leave the score unknown.
    for (const std::string& key : disputed) found[key].erase(member);
  }
  return found;
}

}  // namespace ckavg
