// A DeepSpeed checkpoint is a folder, called a tag, of ordinary torch files. For each rank M of
// tensor parallelism, and each rank R of data parallelism:
//
//   mp_rank_M_model_states.pt                        "module" is the state dict
//   zero_pp_rank_R_mp_rank_M_model_states.pt         the same at ZeRO stage 3, with placeholders
//   [bf16_]zero_pp_rank_R_mp_rank_M_optim_states.pt  from stage 1: master weights in float32
//
// Each training step rounds the master weights into the module, so the masters are the real
// weights. They are stored as flat vectors, with the parameters in the order of "param_shapes":
//
//   stages 1 and 2   a parameter group is one long vector, which is cut into a piece for each rank
//   stage 3          each parameter is cut into equal pieces, and a rank has its piece of each

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/flat_vectors.h"
#include "formats/composite/layouts.h"
#include "formats/composite/without_placeholders.h"
#include "formats/open.h"
#include "formats/torch/torch_file.h"
#include "store/fetch.h"
#include "store/files.h"

namespace ckavg::composite {
namespace {

using Stored = PartedFolder::Stored;
using Share = PartedFolder::Share;

constexpr Format kDeepSpeedFormat = {
    .name = "deepspeed", .loads_only_whole = true, .is_sharded = true};

struct Parameter {
  std::string name;
  Shape shape;
};

// The parameter lists of a model file. They are read from the pickle itself, because
// `Metadata::state` does not preserve their order.
struct ParameterListing {
  std::vector<std::vector<Parameter>> groups;
  std::vector<Parameter> frozen;
  std::map<std::string, std::string> originals;  // Maps a tied name to the name that it is tied to.

  void read(const pickle::Graph& graph) {
    Allowance work(limits::kNamingWork);
    const auto items_under = [&](std::string_view key) {
      const std::optional<pickle::Id> id = pickle::find_item(graph, graph.root, key);
      return id ? pickle::items(graph, *id, work) : std::vector<pickle::Member>();
    };
    const auto parameters = [&](const std::vector<pickle::Member>& shapes) {
      std::vector<Parameter> list;
      for (const pickle::Member& item : shapes) {
        list.push_back({item.name, pickle::as_sizes(graph, item.value, work)});
      }
      return list;
    };
    for (const pickle::Member& group : items_under("param_shapes")) {
      groups.push_back(parameters(pickle::items(graph, group.value, work)));
    }
    frozen = parameters(items_under("frozen_param_shapes"));
    for (const pickle::Member& tie : items_under("shared_params")) {
      originals[tie.name] = graph[tie.value].text();
    }
  }
};

// How the flat vectors are divided among the ranks, as an optimizer file states it.
struct Partitioning {
  uint64_t ranks = 0;
  // The padding after each parameter of each group. May be empty.
  std::vector<std::vector<uint64_t>> paddings;

  void read(const pickle::Graph& graph) {
    Allowance work(limits::kNamingWork);
    const auto state = pickle::find_item(graph, graph.root, "optimizer_state_dict");
    const auto count = state ? pickle::find_item(graph, *state, "partition_count") : std::nullopt;
    if (!count) fail(ErrorKind::corrupt, "it holds no state of a ZeRO optimizer");
    const std::vector<uint64_t> counts = pickle::is_sequence(graph, *count)
                                             ? pickle::as_sizes(graph, *count, work)
                                             : Shape{pickle::as_size(graph, *count, "a count")};
    for (const uint64_t one : counts) ranks = std::max(ranks, one);
    const auto lists = pickle::find_item(graph, *state, "param_alignment_paddings");
    if (!lists) return;
    for (const pickle::Member& group : pickle::items(graph, *lists, work)) {
      paddings.push_back(pickle::as_sizes(graph, group.value, work));
    }
  }
};

const Pattern& model_files() {
  static const Pattern pattern(R"((?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt)");
  return pattern;
}

const Pattern& optimizer_files() {
  static const Pattern pattern(R"((?:bf16_)?zero_pp_rank_(\d+)_?mp_rank_(\d+)_?optim_states\.pt)");
  return pattern;
}

void refuse_other_kinds(const Probe& probe) {
  const auto refuse = [&](std::string_view what, const std::string& sign) {
    fail(ErrorKind::unsupported,
         "{} is a DeepSpeed checkpoint {}, such as {}, which ckavg does not read. Convert each to "
         "one state dict, and average those",
         quote(probe.path.native()), what, quote(sign));
  };
  for (const std::string& name : probe.names) {
    if (contains(name, "expert_") || name.starts_with("expp_"))
      refuse("with files of experts", name);
    if (name.starts_with("layer_")) refuse("with the files of a pipeline", name);
    if (name == "offloaded_tensors") refuse("with weights that were offloaded to NVMe", name);
    if (name == "zero") refuse("in the universal format, with subfolders", name);
  }
}

// Reads the files of one rank of tensor parallelism.
class ModelReader {
 public:
  ModelReader(PartedFolder& folder, const Probe& probe, uint64_t mp_rank, std::string prefix)
      : folder_(folder), mp_rank_(mp_rank), prefix_(std::move(prefix)) {
    for (const auto& [name, numbers] : numbered_names(probe, model_files())) {
      is_stage_3_ = is_stage_3_ || numbers.size() == 2;
      if (numbers.back() == mp_rank) model_names_[numbers.size() == 2 ? numbers[0] : 0] = name;
    }
    for (const auto& [name, numbers] : numbered_names(probe, optimizer_files())) {
      if (numbers[1] != mp_rank || optimizer_names_.emplace(numbers[0], name).second) continue;
      fail(ErrorKind::corrupt, "{} has the files of two saves: {} and {}",
           quote(probe.path.native()), quote(optimizer_names_[numbers[0]]), quote(name));
    }
  }

  void run() && {
    open_first(model_names_, "model", [&](const auto& graph) { listing_.read(graph); }, models_);
    // At stages 1 and 2 the module holds whole tensors, so the module is enough if the optimizer's
    // files were deleted.
    if (is_stage_3_ || !optimizer_names_.empty()) {
      open_first(
          optimizer_names_, "optim", [&](const auto& graph) { partitioning_.read(graph); },
          optimizers_);
      open_others(optimizer_names_, "optim", optimizers_);
      is_stage_3_ ? add_stage_3_masters() : add_stage_2_masters();
    }
    if (is_stage_3_) {
      folder_.needs_optimizer = true;
      open_others(model_names_, "model", models_);
      add_frozen_fragments();
    }
    add_module();
  }

 private:
  using Names = std::map<uint64_t, std::string>;  // By rank.

  // One rank's file: its part number in the folder, and an index of its entries by name.
  struct RankFile {
    size_t part;
    std::unordered_map<std::string_view, size_t> entries;

    [[nodiscard]] std::optional<Stored> find(const std::string& name) const {
      const auto found = entries.find(name);
      return found == entries.end() ? std::nullopt : std::optional(Stored{part, found->second});
    }
  };

  const std::string& name_of_rank(const Names& names, uint64_t rank, std::string_view kind) const {
    if (names.contains(rank)) return names.at(rank);
    const bool is_ranked = is_stage_3_ || kind == "optim";
    const bool is_bf16 = !names.empty() && names.begin()->second.starts_with("bf16_");
    fail_for_missing_rank(
        folder_.path, is_ranked ? rank : mp_rank_,
        fmt::format("{}{}mp_rank_{:02}_{}_states.pt", is_bf16 ? "bf16_" : "",
                    is_ranked ? fmt::format("zero_pp_rank_{}_", rank) : "", mp_rank_, kind));
  }

  [[nodiscard]] FolderPart open(const std::string& name, std::string_view kind,
                                const pytorch::PickleCallback& on_pickle) const {
    const bool is_optimizer = kind == "optim";
    const SourcePtr file = open_input(folder_.path / name);
    const Scope scope = is_optimizer ? Scope::whole : folder_.scope();
    const auto open_file = [file, scope, on_pickle] {
      return pytorch::open_rank_file(file, scope, on_pickle);
    };
    // Only the first rank's file, whose pickle is examined, has to list the module's tensors.
    const bool is_repeated = !is_optimizer && !on_pickle;
    return {.name = name,
            .checkpoint = is_repeated ? without_placeholders(open_file, "module.") : open_file(),
            .use = is_optimizer ? FolderPart::Use::optimizer : FolderPart::Use::model,
            .file = file};
  }

  void add(FolderPart part, std::vector<RankFile>& files) {
    RankFile& file = files.emplace_back(RankFile{.part = folder_.add_part(std::move(part))});
    const std::vector<Entry>& entries = folder_.part(file.part).entries;
    for (size_t i = 0; i < entries.size(); ++i) file.entries.emplace(entries[i].name, i);
  }

  void open_first(const Names& names, std::string_view kind,
                  const std::function<void(const pickle::Graph&)>& read,
                  std::vector<RankFile>& files) {
    const auto on_pickle = [&](const pickle::Graph& graph, const pytorch::Catalog&) {
      read(graph);
    };
    add(open(name_of_rank(names, 0, kind), kind, on_pickle), files);
  }

  void open_others(const Names& names, std::string_view kind, std::vector<RankFile>& files) {
    const uint64_t ranks = partitioning_.ranks;
    limits::kRanks.check(ranks);
    if (names.rbegin()->first >= ranks) {
      fail(ErrorKind::corrupt, "{} was saved by {}, but has {}. Is that left from an earlier save?",
           quote(folder_.path.native()), count_of(ranks, "rank"), quote(names.rbegin()->second));
    }
    for (uint64_t rank = 1; rank < ranks; ++rank) name_of_rank(names, rank, kind);
    std::vector<FolderPart> opened(ranks - 1);
    for_each_waiting(opened.size(), [&](size_t i) { opened[i] = open(names.at(i + 1), kind, {}); });
    for (FolderPart& part : opened) add(std::move(part), files);
  }

  [[nodiscard]] Stored required(const RankFile& file, const std::string& name) const {
    if (const std::optional<Stored> stored = file.find(name)) return *stored;
    fail(ErrorKind::corrupt, "{} lacks {}", quote(folder_.part(file.part).path.native()),
         quote(name));
  }

  void add_parameter(const Parameter& parameter, const std::vector<Share>& shares) {
    const DType dtype =
        shares.empty() ? DType::float32 : folder_.entry(shares.front().stored).tensor()->dtype();
    name_parameter(parameter,
                   folder_.add_tensor(prefix_ + parameter.name, dtype, parameter.shape, shares));
  }

  void name_parameter(const Parameter& parameter, size_t tensor) {
    if (tensors_.emplace(parameter.name, tensor).second) return;
    fail(ErrorKind::corrupt, "{} lists {} twice", quote(folder_.path.native()),
         quote(parameter.name));
  }

  void add_stage_2_masters() {
    const auto& paddings = partitioning_.paddings;
    for (size_t group = 0; group < listing_.groups.size(); ++group) {
      FlatVectors vectors(folder_);
      for (const RankFile& file : optimizers_) {
        vectors.append(required(
            file, fmt::format("optimizer_state_dict.single_partition_of_fp32_groups.{}", group)));
      }
      for (size_t i = 0; const Parameter& parameter : listing_.groups[group]) {
        std::vector<Share> shares;
        vectors.take(parameter.shape, 0, volume(parameter.shape), shares);
        add_parameter(parameter, shares);
        if (group < paddings.size() && i < paddings[group].size())
          vectors.skip(paddings[group][i++]);
      }
      // A group is padded to a multiple of twice the ranks. Older releases saved that padding.
      vectors.check_leftover((2 * optimizers_.size()) - 1);
    }
  }

  void add_stage_3_masters() {
    std::vector<FlatVectors> ranks;
    for (const RankFile& file : optimizers_) {
      FlatVectors& vectors = ranks.emplace_back(folder_);
      for (size_t i = 0;; ++i) {
        const auto stored = file.find(fmt::format("optimizer_state_dict.fp32_flat_groups.{}", i));
        if (!stored) break;
        vectors.append(*stored);
      }
    }
    EqualPieces pieces{.ranks = std::make_shared<const std::vector<FlatVectors>>(ranks)};
    for (const std::vector<Parameter>& group : listing_.groups) {
      for (const Parameter& parameter : group) {
        pieces.shape = parameter.shape;
        // The optimizer's files are consecutive parts of the folder, in the order of their ranks.
        const auto in_part = [pieces, first = optimizers_.front().part](size_t part) {
          std::vector<Share> shares;
          if (part >= first) pieces.add_shares_of(part - first, shares);
          return shares;
        };
        name_parameter(parameter,
                       folder_.add_partitioned_tensor(prefix_ + parameter.name, parameter.shape,
                                                      {pieces, in_part}));
        pieces.offset = checked_add(pieces.offset, pieces.piece_size());
      }
    }
    for (FlatVectors& vectors : ranks) {
      vectors.skip(pieces.offset);
      vectors.check_leftover(0);
    }
  }

  void add_frozen_fragments() {
    for (const Parameter& parameter : listing_.frozen) {
      std::vector<FlatVectors> ranks;
      for (const RankFile& file : models_) {
        ranks.emplace_back(folder_).append(
            required(file, "frozen_param_fragments." + parameter.name));
      }
      const EqualPieces pieces{
          .ranks = std::make_shared<const std::vector<FlatVectors>>(std::move(ranks)),
          .shape = parameter.shape};
      add_parameter(parameter, pieces(Box::whole(parameter.shape)));
    }
  }

  // Registers every further copy of a tensor. Each model file may repeat the tensor, both in its
  // module and among its frozen parameters.
  void add_copies(const std::string& name, size_t tensor) {
    for (const RankFile& file : models_) {
      for (const char* key : {"module.", "frozen_param_fragments."}) {
        const std::optional<Stored> stored = file.find(key + name);
        if (!stored || (is_stage_3_ && key != std::string_view("module."))) continue;
        const Tensor* copy = folder_.entry(*stored).tensor();
        const Shape& shape = folder_.entries[tensor].tensor()->shape();
        if (copy != nullptr && copy->shape() == shape) {
          folder_.add_copy(tensor, folder_.share_at(*stored));
        } else if (is_stage_3_ && folder_.entry(*stored).bytes() == 0) {
          folder_.ignore(*stored);
        } else {
          fail(ErrorKind::corrupt, "{} has {} in two shapes", quote(folder_.path.native()),
               quote(name));
        }
      }
    }
  }

  // Adds the module's tensors. A tensor with no master weights, such as a buffer, is taken from the
  // first rank, as DeepSpeed itself does.
  void add_module() {
    const size_t part = models_.front().part;
    const Checkpoint& file = folder_.part(part);
    const Weights module = in_file(file.path.native(), [&] { return file.weights({"module"}); });
    // Older releases do not list tied names, but tied tensors still share their storage in the
    // module.
    std::unordered_map<std::string, size_t> by_identity;
    for (const auto& [name, index] : module.items) {
      const Tensor* stored = file.entries[index].tensor();
      if (tensors_.contains(name) && stored != nullptr && stored->bytes() > 0) {
        by_identity.emplace(stored->identity(), tensors_.at(name));
      }
    }
    for (const auto& [name, index] : module.items) {
      const Tensor* stored = file.entries[index].tensor();
      if (stored == nullptr || (optimizers_.empty() && listing_.frozen.empty())) {
        folder_.take_tensor(prefix_ + name, {part, index});
        continue;
      }
      if (!tensors_.contains(name)) {
        const auto original = tensors_.find(listing_.originals[name]);
        const auto twin = by_identity.find(stored->identity());
        tensors_[name] = folder_.entries.size();
        if (original != tensors_.end() || twin != by_identity.end()) {
          folder_.add_tie(prefix_ + name,
                          twin != by_identity.end() ? twin->second : original->second);
        } else {
          folder_.entries.push_back({prefix_ + name, *stored, file.entries[index].role});
        }
      }
      add_copies(name, tensors_.at(name));
    }
  }

  PartedFolder& folder_;
  uint64_t mp_rank_;
  std::string prefix_;
  bool is_stage_3_ = false;
  Names model_names_;
  Names optimizer_names_;
  std::vector<RankFile> models_;
  std::vector<RankFile> optimizers_;
  ParameterListing listing_;
  Partitioning partitioning_;
  std::map<std::string, size_t> tensors_;  // Maps a name in the module to its entry in the folder.
};

bool is_deepspeed(const Probe& probe) {
  return std::ranges::any_of(probe.names, [](const std::string& name) {
    return name.ends_with("_states.pt") &&
           (model_files().match(name) || optimizer_files().match(name));
  });
}

Metadata read_deepspeed_metadata(const Probe& probe) {
  refuse_other_kinds(probe);
  const auto names = numbered_names(probe, model_files());
  if (names.empty()) fail_for_missing_rank(probe.path, 0, "mp_rank_00_model_states.pt");
  Metadata metadata = folder_metadata(probe.path, kDeepSpeedFormat);
  metadata.state = ckavg::read_metadata(probe.path / names.begin()->first).state;
  return metadata;
}

std::shared_ptr<PartedFolder> assemble(const Probe& probe, Scope scope) {
  refuse_other_kinds(probe);
  auto folder = std::make_shared<PartedFolder>(probe, kDeepSpeedFormat, scope);
  uint64_t count = 1;
  for (const Pattern* files : {&model_files(), &optimizer_files()}) {
    for (const auto& [name, numbers] : numbered_names(probe, *files)) {
      count = std::max(count, numbers.back() + 1);
    }
  }
  folder->has_whole_tensors = count == 1;
  for (uint64_t rank = 0; rank < count; ++rank) {
    ModelReader(*folder, probe, rank, count == 1 ? "" : fmt::format("mp_rank_{:02}.", rank)).run();
  }
  folder->metadata.state = folder->part(0).metadata.state;
  if (integer_at(*folder->metadata.state, "mp_world_size") > static_cast<int64_t>(count)) {
    fail_for_missing_rank(probe.path, count, fmt::format("mp_rank_{:02}_model_states.pt", count));
  }
  return folder;
}

CheckpointPtr open_deepspeed(const Probe& probe, Scope scope) {
  const std::shared_ptr<PartedFolder> folder = assemble(probe, scope);
  // DeepSpeed's loader opens the tag that "latest" names. With ".", the output can be loaded as if
  // it were a run with a single checkpoint.
  folder->replace_file("latest", ".");
  folder->finish();
  return folder;
}

}  // namespace

const Driver kDeepSpeed = {
    .recognises = is_deepspeed, .open = open_deepspeed, .read_metadata = read_deepspeed_metadata};

CheckpointPtr open_deepspeed_tag(const Probe& probe, Scope scope) {
  const std::shared_ptr<PartedFolder> folder = assemble(probe, scope);
  folder->finish();
  return folder;
}

}  // namespace ckavg::composite
