#include "commands/average/output.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/huggingface/model_folder.h"
#include "formats/huggingface/serving.h"
#include "model/provenance.h"
#include "model/weight_keys.h"
#include "publish/folder_record.h"
#include "store/files.h"

namespace ckavg {
namespace {

TensorCounts count_tensors(const Checkpoint& donor, const Plan& plan, const Writer& writer,
                           const Changes& changes) {
  const auto is_averaged = [&](size_t entry) { return plan.values[entry] != nullptr; };
  TensorCounts counts;
  if (writer.keeps_the_rest) {
    for (size_t i = 0; i < donor.entries.size(); ++i) {
      counts.averaged += is_averaged(i) ? 1U : 0U;
      const Entry& entry = donor.entries[i];
      const bool is_dropped =
          (changes.drop_optimizer && entry.role == Role::optimizer) || changes.drops(entry.name);
      counts.dropped += is_dropped && !is_averaged(i) ? 1U : 0U;
    }
  } else {
    for (const Weights::Item& item : plan.weights.items) {
      counts.averaged += is_averaged(item.entry) ? 1U : 0U;
    }
    counts.dropped = donor.entries.size() - plan.weights.items.size();
  }
  counts.kept = donor.entries.size() - counts.averaged - counts.dropped;
  if (!plan.grown_model.empty())
    counts.averaged += plan.grown_model.size() - plan.weights.items.size();
  return counts;
}

Layout lay_out_files(const Writer& writer, const Plan& plan, const Changes& changes,
                     const Recipe& recipe) try {
  return writer.lay_out(plan.weights, changes);
} catch (const Error& error) {
  if (!recipe.output.for_inference || !contains(error.what(), "--drop-optimizer")) throw;
  fail(error.kind(), "{}\n  --for-inference implies --drop-optimizer", error.what());
}

void edit_folder(Layout& layout, const Checkpoint& donor, const Plan& plan, const Recipe& recipe) {
  for (const auto& [name, text] : plan.texts) {
    auto file = std::ranges::find(layout.files, name, &OutputFile::name);
    if (file == layout.files.end()) file = layout.files.emplace(file);
    *file = OutputFile::of_bytes(name, text);
  }
  if (!recipe.merging.base.empty()) huggingface::remove_past_of_base(layout);
  if (!plan.tokenizer_folder.empty()) huggingface::replace_tokenizer(layout, plan.tokenizer_folder);
  // Only in a Hugging Face folder is it known which files the loader needs.
  if (recipe.output.for_inference && donor.format.name == huggingface::kFormat.name)
    huggingface::keep_only_for_inference(layout);
}

// Lets every copied record go unread, except the records that hold weights.
void spare_optimizer_from_reading(OutputFile& file, const Checkpoint& donor, const Plan& plan) {
  std::unordered_set<const Record*> weights;
  for (const Entry& entry : donor.entries) {
    const auto holds_entry = [&](const std::string& key) { return is_within_key(entry.name, key); };
    if (entry.role == Role::optimizer || std::ranges::any_of(plan.optimizer_keys, holds_entry)) {
      continue;
    }
    for (const Tensor& part : entry.parts()) {
      for (const Piece& piece : part.pieces()) weights.insert(piece.record.get());
    }
  }
  for (Range& range : file.ranges) {
    const auto* record = std::get_if<RecordPtr>(&range.content);
    range.may_go_unread = record != nullptr && !weights.contains(record->get());
  }
}

}  // namespace

PlannedOutput lay_out_output(const Checkpoint& donor, const Plan& plan, const Writer& writer,
                             const Recipe& recipe, const std::string& provenance) {
  const bool has_base = !recipe.merging.base.empty();
  if (plan.outdates_optimizer && !has_base && writer.keeps_the_rest && !donor.allows_new_shapes()) {
    fail(
        ErrorKind::unsupported,
        "--lora exact changes the factors' shapes, which the format of {} does not allow. Save the "
        "adapters by themselves, and average those",
        quote(donor.path.native()));
  }
  const Changes changes{.values = plan.values,
                        .keys = plan.keys,
                        .drop_optimizer = recipe.output.drop_optimizer || plan.outdates_optimizer,
                        .cast = plan.cast,
                        .is_cast_implied = recipe.tensors.accumulates && !recipe.output.cast,
                        .provenance = provenance,
                        .accumulates = recipe.tensors.accumulates,
                        .optimizer_keys = plan.optimizer_keys,
                        .grown_model = plan.grown_model};
  PlannedOutput output{.layout = lay_out_files(writer, plan, changes, recipe),
                       .tensors = count_tensors(donor, plan, writer, changes)};
  Layout& layout = output.layout;
  if (layout.is_folder()) {
    edit_folder(layout, donor, plan, recipe);
  } else if (has_base && !plan.texts.empty()) {
    layout.diagnostics.add(Code::configs_differ,
                           "the merge changes the head or the vocabulary, so the base's config "
                           "does not fit the output, which is one "
                           "file. To get a config that fits, end the output's name with a slash");
  }
  if (recipe.output.max_shard_size && !writer.makes_shards) {
    layout.diagnostics.add(
        Code::no_effect, "--max-shard-size has no effect, because the output {}",
        is_folder(donor.path) && writer.keeps_the_rest
            ? "is not split anew. For that, add --format safetensors, and give "
              "the output a name with no suffix"
            : "has shards only if it is a folder of safetensors that is no adapter");
  }
  output.bytes = layout.size();
  if (!layout.is_folder()) {
    if (writer.keeps_the_rest) spare_optimizer_from_reading(layout.files.front(), donor, plan);
    return output;
  }

  const std::string listing = with_file_list(provenance, layout.names());
  // The length of the complete record does not depend on the values of the checksums.
  output.bytes += with_contents(listing, contents_of(layout)).size();
  layout.files.push_back(OutputFile::of_bytes(kProvenanceFile, listing));
  for (OutputFile& file : layout.files) file.wants_checksum = true;
  return output;
}

}  // namespace ckavg
