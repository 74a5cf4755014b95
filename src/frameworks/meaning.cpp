#include "frameworks/meaning.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/text.h"
#include "frameworks/configs.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr auto kSentencePieceFiles =
    std::to_array<const char*>({"tokenizer.model", "spiece.model", "sentencepiece.bpe.model"});

// What each row of a matrix stands for: a token or a class.
using Rows = std::map<int64_t, std::string>;

// Parses a list of names, a map of rows to names, or a map of names to rows. A SentencePiece model
// in tokenizer.json is a list of [name, score].
Rows rows_of(const Json& table) {
  Rows rows;
  if (!table.is_structured()) return rows;
  for (const auto& [key, item] : table.items()) {
    const Json& value = item.is_array() && !item.empty() ? item.front() : item;
    const std::optional<int64_t> row = parse_integer(key);
    if (value.is_string() && row) rows[*row] = value.get<std::string>();
    if (value.is_number_integer() && table.is_object()) rows[value.get<int64_t>()] = key;
  }
  return rows;
}

Rows read_vocabulary(const fs::path& file) {
  if (file.extension() == ".txt") {
    std::string text = without_byte_order_mark(read_small_file(file));
    if (text.ends_with('\n')) text.pop_back();
    Rows rows;
    for (std::string& line : split(text, '\n')) {
      if (line.ends_with('\r')) line.pop_back();
      rows.emplace(rows.size(), std::move(line));
    }
    return rows;
  }
  const Json content = read_json_if_sound(file);
  if (file.filename() != "tokenizer.json") return rows_of(content);
  Rows rows = rows_of(at_path(content, "model/vocab"));
  for (const Json& added : at_path(content, "added_tokens")) {
    if (const auto id = integer_at(added, "id")) rows[*id] = text_at(added, "content").value_or("");
  }
  return rows;
}

// "LABEL_0" is what transformers calls a class that nobody has named.
Rows read_labels(const Json& table) {
  Rows rows = rows_of(table);
  std::erase_if(rows, [](const auto& row) { return row.second.starts_with("LABEL_"); });
  for (auto& [row, label] : rows) label = lowercase(label);
  return rows;
}

std::optional<fs::path> find_vocabulary(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "vocab.json", "vocab.txt"}) {
    if (is_file(folder / name)) return folder / name;
  }
  return std::nullopt;
}

// Returns the files in `folder` that map tokens to rows. Added tokens may be in a separate file.
std::vector<fs::path> find_token_files(const fs::path& folder) {
  std::vector<fs::path> files;
  if (const std::optional<fs::path> vocabulary = find_vocabulary(folder))
    files.push_back(*vocabulary);
  if (is_file(folder / "added_tokens.json")) files.push_back(folder / "added_tokens.json");
  return files;
}

class Comparer {
 public:
  Comparer(const Checkpoint& donor, const Checkpoint& other)
      : donor_(quote(donor.path.native())), other_(quote(other.path.native())) {}

  void compare_folders(const fs::path& a, const fs::path& b) {
    const auto differs = [&](const char* name) {
      return is_file(a / name) && is_file(b / name) && !have_same_bytes(a / name, b / name);
    };
    if (differs("adapter_config.json")) {
      compare_adapters(read_json_if_sound(a / "adapter_config.json"),
                       read_json_if_sound(b / "adapter_config.json"));
    }
    if (differs("config.json")) {
      compare_configs(read_json_if_sound(a / "config.json"), read_json_if_sound(b / "config.json"));
    }
    if (differs("added_tokens.json"))
      compare_vocabularies(a / "added_tokens.json", b / "added_tokens.json");

    const std::optional<fs::path> first = find_vocabulary(a);
    const std::optional<fs::path> second = find_vocabulary(b);
    if (first && second) {
      if (!have_same_bytes(*first, *second)) compare_vocabularies(*first, *second);
      return;
    }
    for (const char* name : kSentencePieceFiles) {
      if (differs(name))
        found.add(Code::vocabulary, "{} and {} differ in {}, so their vocabularies may too", donor_,
                  other_, name);
    }
  }

  void compare_states(const Json& a, const Json& b, const Profile& profile) {
    std::vector<std::string> labels = {"class_to_idx", "classes", "class_names", "id2label"};
    std::ranges::copy(profile.label_paths, std::back_inserter(labels));
    for (const std::string& path : labels) {
      compare_rows(Code::label_order, "label", read_labels(at_path(a, path)),
                   read_labels(at_path(b, path)));
    }
    // A translation model has a vocabulary for each of its languages.
    const Json& first = at_path(a, "vocab");
    const Json& second = at_path(b, "vocab");
    compare_rows(Code::vocabulary, "token", rows_of(first), rows_of(second));
    for (const auto& [side, tokens] : first.items()) {
      if (first.is_object() && tokens.is_structured())
        compare_rows(Code::vocabulary, "token", rows_of(tokens), rows_of(at_path(second, side)));
    }
  }

  Diagnostics found;

 private:
  void compare_vocabularies(const fs::path& a, const fs::path& b) {
    compare_rows(Code::vocabulary, "token", read_vocabulary(a), read_vocabulary(b));
  }

  void compare_rows(Code code, std::string_view noun, const Rows& a, const Rows& b) {
    for (const auto& [row, name] : a) {
      const auto other = b.find(row);
      if (other == b.end() || other->second == name) continue;
      found.add(
          code,
          "{} {} is {} in {}, but {} in {}, so the average mixes rows that mean different things",
          noun, row, quote(name), donor_, quote(other->second), other_);
      return;
    }
  }

  // A setting that is absent, null, false or empty has its default.
  void compare_adapters(const Json& a, const Json& b) {
    for (const char* key : {"lora_alpha", "alpha_pattern", "use_rslora"}) {
      const auto setting = [&](const Json& config) {
        const Json& value = at_path(config, key);
        return value.empty() || value == false ? Json() : value;
      };
      if (a.is_null() || b.is_null() || setting(a) == setting(b)) continue;
      found.add(Code::lora_scaling,
                "{} is {} in {}, but {} in {}. The output has the donor's value, so the other "
                "input's update "
                "is scaled wrongly",
                key, quote(to_text(at_path(a, key))), donor_, quote(to_text(at_path(b, key))),
                other_);
    }
  }

  void compare_configs(const Json& a, const Json& b) {
    compare_rows(Code::label_order, "label", read_labels(at_path(a, "id2label")),
                 read_labels(at_path(b, "id2label")));
    const Json& first = at_path(a, "tie_word_embeddings");
    const Json& second = at_path(b, "tie_word_embeddings");
    if (!first.is_boolean() || !second.is_boolean() || first == second) return;
    found.add(Code::tied_head, "{} ties its head to its embedding, and {} does not",
              first == true ? donor_ : other_, first == true ? other_ : donor_);
  }

  std::string donor_;
  std::string other_;
};

}  // namespace

fs::path folder_of(const Checkpoint& checkpoint) {
  return is_folder(checkpoint.path) ? checkpoint.path : checkpoint.path.parent_path();
}

std::vector<std::optional<uint64_t>> count_tokens(std::span<const CheckpointPtr> inputs) {
  std::vector<std::optional<uint64_t>> counts(inputs.size());
  const auto is_elsewhere = [&](const CheckpointPtr& input) {
    return folder_of(*input) != folder_of(*inputs.front());
  };
  if (std::ranges::none_of(inputs, is_elsewhere)) return counts;
  std::vector<std::vector<fs::path>> files;
  for (const CheckpointPtr& input : inputs) files.push_back(find_token_files(folder_of(*input)));
  const auto is_as_first = [&](const std::vector<fs::path>& own) {
    return std::ranges::equal(own, files.front(), have_same_bytes);
  };
  if (std::all_of(files.begin() + 1, files.end(), is_as_first)) return counts;

  std::optional<uint64_t> first_added;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const fs::path& file : files[i]) {
      const Rows rows = read_vocabulary(file);
      if (rows.empty() || rows.begin()->first < 0) continue;
      counts[i] = std::max(counts[i].value_or(0), static_cast<uint64_t>(rows.rbegin()->first) + 1);
      const auto first = static_cast<uint64_t>(rows.begin()->first);
      if (file.filename() == "added_tokens.json")
        first_added = std::min(first_added.value_or(first), first);
    }
  }
  // A SentencePiece model is not parsed. Its tokens end where another input's added tokens begin.
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto has = [&](const char* name) { return is_file(folder_of(*inputs[i]) / name); };
    if (!counts[i] && std::ranges::any_of(kSentencePieceFiles, has)) counts[i] = first_added;
  }
  return counts;
}

Diagnostics compare_meanings(const Checkpoint& donor, const Checkpoint& other) {
  Comparer comparer(donor, other);
  if (donor.metadata.state && other.metadata.state) {
    comparer.compare_states(*donor.metadata.state, *other.metadata.state,
                            recognise(donor.path, donor.metadata));
    comparer.found.add(compare_stored_configs(donor, other));
  }
  const fs::path own = folder_of(donor);
  const fs::path others = folder_of(other);
  if (own == others) return comparer.found;
  // A pipeline has a config or a tokenizer in each of its subfolders.
  std::set<fs::path> subfolders;
  for (const fs::path& file : donor.files)
    subfolders.insert(file.lexically_relative(own).parent_path());
  for (const fs::path& subfolder : subfolders) {
    comparer.compare_folders(own / subfolder, others / subfolder);
    comparer.found.add(compare_config_files(own / subfolder, others / subfolder, donor, other));
  }
  return comparer.found;
}

}  // namespace ckavg
