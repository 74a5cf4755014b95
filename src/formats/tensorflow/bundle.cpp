#include "formats/tensorflow/bundle.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/order.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/tensorflow/bundle_files.h"
#include "formats/tensorflow/bundle_index.h"
#include "formats/tensorflow/bundle_writer.h"
#include "formats/tensorflow/object_graph.h"
#include "formats/tensorflow/state_file.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "store/files.h"

namespace ckavg::tensorflow {
namespace {

namespace fs = std::filesystem;

constexpr Format kFormat = {.name = "tensorflow",
                            .keeps_integers = true,
                            .donor_is_newest = true,
                            .has_linked_files = true};

constexpr const char* kGlobalStep = "global_step";

// Returns whether a variable tracks the training step. Some counters, such as Adam's beta1_power,
// are floats, but their mean would correspond to no step.
bool is_counter(const std::string& name) {
  static const Pattern power(R"(beta[12]_power(_\d{1,9})?)");
  const std::string last = name.substr(name.rfind('/') + 1, 100);
  return is_one_of(last, {kGlobalStep, "save_counter"}) ||
         (last.starts_with("beta") && power.match(last));
}

class Bundle final : public Checkpoint {
 public:
  Bundle(const fs::path& given, fs::path prefix)
      : Checkpoint(given, kFormat),
        prefix_(std::move(prefix)),
        index_(open_input(with_suffix(prefix_, ".index"))) {
    table_ = sstable::read(whole_record(index_)->read());
    variables_ = read_variables(table_, [&](uint64_t shard, uint64_t count) {
      return open_input(with_suffix(prefix_, shard_suffix(shard, count)));
    });
    index_->check_in_place();
    for (const Variable& variable : variables_) entries.push_back({variable.name, variable.data});
    if (const std::optional<size_t> graph = find(ObjectGraph::kKey)) {
      graph_.emplace(read_string(variables_[*graph]));
      assign_roles_by_graph();
    } else {
      assign_roles_by_name();
    }
    for (Entry& entry : entries) {
      const size_t slash = entry.name.find('/');
      if (slash != std::string::npos) entry.path = {{Segment::Kind::mapping, slash}};
      if (entry.role == Role::weight && (entry.tensor() == nullptr || is_counter(entry.name))) {
        entry.role = Role::bookkeeping;
      }
    }
    files = files_of(prefix_);
    files.push_back(folder_of(prefix_) / kStateFile);
    read_step_and_provenance();
  }

  // If set, the output is only the index and the data, under the bundle's present name.
  bool is_bare = false;

  [[nodiscard]] bool knows_its_model() const override { return true; }

  [[nodiscard]] Weights weights(const std::vector<std::string>& keys) const override {
    Weights chosen{.keys = keys};
    if (keys.empty()) chosen.keys = {graph_ && !graph_->under("model").empty() ? "model" : ""};
    std::set<size_t> seen;
    const auto add = [&](const std::string& name, size_t entry) {
      if (entries[entry].tensor() != nullptr && seen.insert(entry).second) {
        chosen.items.push_back({name, entry});
      }
    };
    for (const std::string& key : chosen.keys) {
      const std::vector<Weights::Item> items = items_under(key);
      if (items.empty()) {
        fail(ErrorKind::selection, "{} has no variables under {}. It has: {}", quote(path.native()),
             quote(key), key_options(keys_where(entries, looks_like_weight)));
      }
      for (const auto& [name, entry] : items) {
        add(chosen.keys.size() > 1 ? key + '/' + name : name, entry);
      }
    }
    if (keys.empty()) {
      for (const size_t entry : trained_only_) add(entries[entry].name, entry);
    }
    return chosen;
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    if (changes.casts(entries) || changes.drop_optimizer) {
      fail(ErrorKind::unsupported,
           "{} does not apply to a TensorFlow bundle, which is restored only into the very "
           "variables that were saved. Add --format safetensors for the weights alone",
           changes.casts(entries) ? changes.cast_option() : "--drop-optimizer");
    }
    if (is_bare) return lay_out_variables(prefix_.filename(), changes);
    const std::string name = changes.restart_as.empty() ? output_name() : changes.restart_as;
    Layout layout = lay_out_variables(name, changes);
    layout.files.push_back(OutputFile::of_bytes(kStateFile, state_naming(name)));
    const auto copy_if_there = [&](const fs::path& file, const std::string& as) {
      if (is_file(file)) layout.files.push_back(OutputFile::copy_of(as, open_input(file)));
    };
    copy_if_there(with_suffix(prefix_, ".meta"), name + ".meta");
    // OpenNMT-tf builds the model from this.
    for (const char* file : {"model_description.py", "model_description.pkl"}) {
      copy_if_there(folder_of(prefix_) / file, file);
    }
    index_->check_in_place();  // Check again, because copying has only just opened the files above.
    if (!tables_.empty()) {
      layout.diagnostics.add(Code::lookup_tables,
                             "lookup tables are saved in no fixed order, so they are not averaged "
                             "but are the donor's: {}",
                             quote_some(tables_));
    }
    return layout;
  }

 private:
  [[nodiscard]] std::optional<size_t> find(std::string_view name) const {
    const auto found = std::ranges::lower_bound(variables_, name, {}, &Variable::name);
    if (found == variables_.end() || found->name != name) return std::nullopt;
    return found - variables_.begin();
  }

  [[nodiscard]] size_t entry_of(const ObjectGraph::Found& found) const {
    const std::optional<size_t> entry = find(found.key);
    if (!entry) {
      fail(ErrorKind::corrupt, "{} lacks {}, which its object graph names", quote(path.native()),
           quote(found.key));
    }
    return *entry;
  }

  // A lookup table is the pair NAME-keys and NAME-values.
  void assign_roles_by_name() {
    for (size_t i = 0; i < variables_.size(); ++i) {
      const std::string& name = variables_[i].name;
      if (!name.ends_with("-keys")) continue;
      const std::string table = name.substr(0, name.size() - 5);
      if (const std::optional<size_t> values = find(table + "-values")) {
        entries[i].role = entries[*values].role = Role::bookkeeping;
        tables_.push_back(table);
      }
    }
  }

  // Renames each variable to its path in the object graph that avoids every optimizer. A variable
  // with no such path is optimizer state, unless a Keras 3 optimizer lists the variable as trained.
  void assign_roles_by_graph() {
    for (Entry& entry : entries) {
      entry.role = entry.tensor() == nullptr ? Role::bookkeeping : Role::optimizer;
      entry.name = entry.name.substr(0, entry.name.rfind("/.ATTRIBUTES/VARIABLE_VALUE"));
    }
    assign_roles_by_name();
    for (const ObjectGraph::Found& found : graph_->under("")) {
      if (!found.is_variable) continue;
      Entry& entry = entries[entry_of(found)];
      entry.name = found.path;
      entry.role = Role::weight;
    }
    for (const ObjectGraph::Found& found : graph_->trained()) {
      if (!found.is_variable || entries[entry_of(found)].role == Role::weight) continue;
      entries[entry_of(found)].role = Role::weight;
      trained_only_.push_back(entry_of(found));
    }
  }

  [[nodiscard]] std::vector<Weights::Item> items_under(const std::string& key) const {
    std::vector<Weights::Item> items;
    if (graph_ && !key.empty()) {
      for (const ObjectGraph::Found& found : graph_->under(key)) {
        if (found.is_variable) items.push_back({found.path, entry_of(found)});
      }
      return items;
    }
    for (size_t i = 0; i < entries.size(); ++i) {
      const std::string& name = entries[i].name;
      const bool selected = key.empty() ? entries[i].role != Role::optimizer
                                        : name == key || name.starts_with(key + '/');
      if (selected) items.push_back({name, i});
    }
    return items;
  }

  void read_step_and_provenance() {
    const std::string name = prefix_.filename().string();
    const size_t dash = name.rfind('-');
    if (dash != std::string::npos) step_ = parse_integer(name.substr(dash + 1));
    const std::optional<size_t> stored = find(kGlobalStep);
    const Tensor* counter = stored ? entries[*stored].tensor() : nullptr;
    if (!step_ && counter != nullptr && counter->shape().empty() &&
        family_of(counter->dtype()) == Family::integer) {
      int64_t step = 0;
      counter->first_piece().record->read().copy(reinterpret_cast<char*>(&step), sizeof step);
      step_ = step;
    }
    metadata.state = std::make_shared<const Json>(step_ ? Json{{kGlobalStep, *step_}} : Json());
    metadata.format = format.name;
    // Training may have continued in an output folder. The checkpoints that it added are not
    // averages, so the folder's provenance applies only to the bundle that the record lists.
    const std::string record = read_folder_provenance(folder_of(prefix_));
    if (!record.empty() && std::ranges::count(listed_files(record), name + ".index") > 0) {
      metadata.provenance = record;
    }
  }

  // OpenNMT-tf 2 upgrades a name-based checkpoint only if its name starts with "model".
  [[nodiscard]] std::string output_name() const {
    if (graph_) return prefix_.filename().string();
    return step_ ? fmt::format("model.ckpt-{}", *step_) : "model.ckpt";
  }

  [[nodiscard]] Layout lay_out_variables(const std::string& name, const Changes& changes) const {
    // In the donor's order, so that the inputs are read from start to end.
    const std::vector<size_t> order = order_by(variables_.size(), [&](size_t i) {
      const Record& record = *variables_[i].stored.front().record;
      return std::pair<std::string_view, uint64_t>(record.source->label(), record.offset);
    });
    const bool zero_step = !changes.restart_as.empty() && !graph_;
    const std::optional<size_t> step = find(kGlobalStep);
    BundleWriter writer(name, table_);
    for (const size_t i : order) {
      if (!zero_step || i != step) writer.add(variables_[i], changes.values[i]);
    }
    const Tensor* counter = step ? entries[*step].tensor() : nullptr;
    if (zero_step) {
      writer.add_zero(kGlobalStep, counter != nullptr ? counter->dtype() : DType::int64);
    }
    return std::move(writer).finish();
  }

  fs::path prefix_;
  SourcePtr index_;
  sstable::Table table_;
  std::vector<Variable> variables_;  // One for each entry.
  std::optional<ObjectGraph> graph_;
  std::vector<size_t> trained_only_;  // Weights that nothing but an optimizer holds.
  std::vector<std::string> tables_;
  std::optional<int64_t> step_;
};

bool recognises(const Probe& probe) { return !probe.path.empty() && find_prefix(probe.path); }

CheckpointPtr open(const Probe& probe, Scope /*scope*/) {
  const fs::path prefix = find_prefix(probe.path).value_or(probe.path);
  return in_file(with_suffix(prefix, ".index").native(),
                 [&] { return std::make_shared<Bundle>(probe.path, prefix); });
}

std::vector<fs::path> files(const fs::path& path) {
  if (const std::optional<fs::path> prefix = find_prefix(path)) return files_of(*prefix);
  // An interrupted deletion leaves the data without the index.
  std::vector<fs::path> left = is_file(path) ? std::vector<fs::path>() : files_of(path);
  if (!left.empty() && !left.back().extension().native().starts_with(".data")) left.clear();
  return left;
}

void group_names(std::vector<std::string>& names) {
  std::vector<std::string> grouped;
  for (const std::string& name : names) {
    const std::optional<std::string> prefix = prefix_of(name);
    if (!prefix || !std::ranges::binary_search(names, *prefix + ".index")) {
      grouped.push_back(name);
    } else if (name.ends_with(".index")) {
      grouped.push_back(*prefix);
    }
  }
  names = std::move(grouped);
}

}  // namespace

CheckpointPtr open_bare(const fs::path& prefix) {
  return in_file(with_suffix(prefix, ".index").native(), [&] {
    const auto bundle = std::make_shared<Bundle>(prefix, prefix);
    bundle->is_bare = true;
    return bundle;
  });
}

const Driver kDriver = {
    .recognises = recognises, .open = open, .files = files, .group_names = group_names};

}  // namespace ckavg::tensorflow
