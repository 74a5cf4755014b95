#include "select/run.h"

#include <algorithm>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "formats/tensorflow/bundle_files.h"
#include "formats/tensorflow/state_file.h"
#include "io/input_file.h"
#include "select/run_order.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Kind = Name::Kind;

// A framework's file that is empty is one whose save was cut short, not a stray.
bool is_candidate(const fs::path& path, const Name& name) {
  if (name.kind == Kind::numbered || name.kind == Kind::copy) return true;
  return name.kind != Kind::other && looks_like_checkpoint(path);
}

// The names in a folder, where a bundle's files count as the one name of their prefix.
std::vector<std::string> checkpoint_names(const fs::path& folder) {
  const std::vector<std::string> files = list_folder(folder);
  std::vector<std::string> names;
  for (const std::string& file : files) {
    const std::optional<std::string> prefix = tensorflow::prefix_of(file);
    if (!prefix || !std::ranges::binary_search(files, *prefix + ".index")) {
      names.push_back(file);
    } else if (file.ends_with(".index")) {
      names.push_back(*prefix);
    }
  }
  return names;
}

// Lightning and torchtitan keep the checkpoints a level or more below what users call the run.
fs::path descend(const fs::path& folder) {
  static const Pattern inner(R"(checkpoints?|lightning_logs|version_\d+)");
  std::vector<fs::path> below;
  for (const std::string& name : checkpoint_names(folder)) {
    if (inner.match(name) && is_folder(folder / name)) {
      below.push_back(folder / name);
    } else if (is_candidate(folder / name, parse_name(name))) {
      return folder;
    }
  }
  return below.size() == 1 ? descend(below.front()) : folder;
}

class Scanner {
 public:
  Scanner(const std::string& pattern, const FactsReader& read) : read_(read) {
    if (!pattern.empty()) pattern_.emplace(pattern);
  }

  Run scan(const std::vector<fs::path>& inputs) && {
    if (inputs.size() == 1 && is_folder(inputs.front())) {
      add_folder(pattern_ ? inputs.front() : descend(inputs.front()));
    } else {
      found_.label = "the inputs";
      for (const fs::path& path : inputs) add_listed(path);
    }
    return put_in_order(std::move(found_));
  }

 private:
  [[nodiscard]] Name name_of(const std::string& text) const {
    if (!pattern_) return parse_name(text);
    const std::optional<Pattern::Groups> groups = pattern_->match(text);
    if (!groups) return {.kind = Kind::other};
    const std::optional<int64_t> step = parse_integer(groups->front());
    if (!step) {
      fail(ErrorKind::selection, "--pattern's group takes {} from {}, which is not a whole number",
           quote(groups->front()), quote(text));
    }
    return {.kind = Kind::numbered, .step = step, .metrics = parse_name(text).metrics};
  }

  void add_folder(const fs::path& folder) {
    found_.label = quote(folder.native());
    for (const std::string& text : checkpoint_names(folder)) {
      const Name name = name_of(text);
      if (is_candidate(folder / text, name)) {
        add(folder / text, name);
      } else if (!text.starts_with('.') && text != tensorflow::kStateFile) {
        found_.pass_over(pattern_ ? "what --pattern does not match" : "what is not a checkpoint",
                         text);
      }
    }
    // TensorFlow's state file names the latest. Any later one is unfinished, or from before a
    // restart.
    const std::string latest = tensorflow::read_state(folder).latest;
    if (const Name last = name_of(latest); last.step && is_file(folder / (latest + ".index"))) {
      found_.remove_if(
          [&](const Member& member) {
            return member.name.series == last.series && member.name.step > last.step;
          },
          "what is later than the latest in the file 'checkpoint'");
    }
    const auto by_epoch = read_epoch_metrics(folder);
    for (Member& member : found_.members) {
      const auto found = member.name.epoch ? by_epoch.find(*member.name.epoch) : by_epoch.end();
      if (found != by_epoch.end()) {
        member.facts.metrics.insert(found->second.begin(), found->second.end());
      }
    }
  }

  void add_listed(const fs::path& path) {
    const std::string text = base_name(path);
    const Name name = name_of(tensorflow::prefix_of(text).value_or(text));
    if (name.kind == Kind::other) {
      found_.pass_over("what is not one of the series", base_name(path));
      return;
    }
    if (!looks_like_checkpoint(path)) open_checkpoint(path);  // It says what is wrong.
    add(path, name);
  }

  void add(const fs::path& path, const Name& name) {
    Member member{.path = path, .name = name};
    try {
      std::optional<Facts> facts = read_ ? read_(path) : read_facts(path, read_metadata(path));
      if (!facts) return;
      member.facts = std::move(*facts);
    } catch (const Error& error) {
      member.problem = error;
    }
    // A name's value is rounded, so the stored one is the better.
    member.facts.metrics.insert(name.metrics.begin(), name.metrics.end());
    if (member.facts.is_average || name.kind == Kind::average) {
      found_.pass_over("earlier averages", base_name(path));
    } else if (name.kind == Kind::unknown) {
      found_.pass_over("what has no step in its name", base_name(path));
    } else {
      found_.members.push_back(std::move(member));
    }
  }

  const FactsReader& read_;
  std::optional<Pattern> pattern_;
  Roll found_;
};

}  // namespace

Run scan_run(const std::vector<fs::path>& inputs, const std::string& pattern,
             const FactsReader& read) {
  return Scanner(pattern, read).scan(inputs);
}

}  // namespace ckavg
