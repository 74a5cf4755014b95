#include "formats/writer.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/huggingface/model_folder.h"
#include "formats/huggingface/serving.h"
#include "formats/nemo/nemo_archive.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/torch/torch_file.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool is_named_as_torch_file(const fs::path& output) {
  return is_one_of(output.extension().native(), {".pt", ".pth", ".bin", ".ckpt"});
}

Writer own_format(const Checkpoint& donor, const fs::path& output) {
  const auto lay_out = [&donor, output](const Weights& /*weights*/, const Changes& changes) {
    Layout layout = donor.lay_out(changes);
    if (donor.format.name == safetensors::kFormat.name && is_named_as_torch_file(output)) {
      layout.diagnostics.add(
          Code::misleading_suffix,
          "{} is safetensors, as the donor is. For torch.load, add --format torch",
          quote(output.native()));
    }
    return layout;
  };
  return {.keeps_the_rest = true, .suffix = donor.format.suffix, .lay_out = lay_out};
}

std::vector<NamedValue> model_values(const Checkpoint& donor, const Weights& weights,
                                     const Changes& changes) {
  if (changes.grown_model.empty()) return named_values(donor, weights, changes.values);
  return {changes.grown_model.begin(), changes.grown_model.end()};
}

// Returns a weights-only writer. `write` receives the named values and the provenance record.
template <typename Write>
Writer weights_alone(const Checkpoint& donor, std::string_view suffix, Write write) {
  return {.suffix = suffix,
          .lay_out = [&donor, write](const Weights& weights, const Changes& changes) {
            return write(model_values(donor, weights, changes), changes.provenance);
          }};
}

Writer folder_of_weights(const Checkpoint& donor, uint64_t shard_size) {
  return {.makes_shards = !huggingface::describes_adapter(donor.config_folder),
          .lay_out = [&donor, shard_size](const Weights& weights, const Changes& changes) {
            // --key may have chosen one component of a pipeline.
            fs::path folder = donor.config_folder;
            const std::string key = weights.keys.size() == 1 ? weights.keys.front() : "";
            if (donor.format.name == huggingface::kFormat.name && !key.empty() &&
                is_folder(folder / key))
              folder /= key;
            return huggingface::lay_out_weights(model_values(donor, weights, changes), folder,
                                                shard_size, changes);
          }};
}

Writer file_of_weights(const Checkpoint& donor) {
  return weights_alone(donor, ".safetensors", [](const auto& values, const auto& provenance) {
    return Layout::single(safetensors::lay_out_weights(values, provenance));
  });
}

// Wraps `writer` for an output whose name ends in a slash, and which must therefore be a folder. If
// `writer` makes a single file, that file gets the donor's name, or "model" plus the suffix if it
// holds only weights.
Writer into_folder(Writer writer, const Checkpoint& donor) {
  const std::string name =
      writer.keeps_the_rest ? base_name(donor.path) : "model" + std::string(writer.suffix);
  writer.suffix = "";
  writer.lay_out = [&donor, name, inner = writer.lay_out](const Weights& weights,
                                                          const Changes& changes) {
    Layout layout = inner(weights, changes);
    if (layout.is_folder()) return layout;
    layout.files.front().name = name;
    const fs::path beside =
        is_folder(donor.path) ? donor.path : absolute_normal(donor.path).parent_path();
    std::ranges::move(huggingface::copy_description(beside, changes.cast),
                      std::back_inserter(layout.files));
    return layout;
  };
  return writer;
}

Writer writer_for_format(const Checkpoint& donor, OutputFormat format,
                         std::optional<uint64_t> max_shard_size, const fs::path& output) {
  const bool named_safetensors = output.extension() == safetensors::kFormat.suffix;
  if (format != OutputFormat::same && format != OutputFormat::safetensors) {
    if (named_safetensors) {
      fail(ErrorKind::usage,
           "torch.load would take {} for safetensors, because of its suffix. Choose another name "
           "or format",
           quote(output.native()));
    }
    if (format == OutputFormat::state_dict) {
      return weights_alone(donor, ".pt", [](const auto& values, const auto& provenance) {
        return Layout::single(pytorch::lay_out_state_dict(values, provenance));
      });
    }
    const auto loader =
        format == OutputFormat::torch ? pytorch::Loader::python : pytorch::Loader::libtorch;
    return weights_alone(donor, ".pt", [loader](const auto& values, const auto& provenance) {
      return Layout::single(pytorch::lay_out_weights(values, loader, provenance));
    });
  }
  // Lightning saves the checkpoints of a NeMo run as torch files, but NeMo's users want a .nemo
  // archive as the output.
  if (format == OutputFormat::same && output.extension() == nemo::kFormat.suffix &&
      donor.format.name.starts_with("torch")) {
    return nemo::writer_from_sibling_archive(donor, output);
  }
  const bool converts = named_safetensors && donor.format.name != safetensors::kFormat.name;
  if (format == OutputFormat::same && !converts) return own_format(donor, output);

  if (is_folder(donor.path) && !named_safetensors) {
    return folder_of_weights(donor, max_shard_size.value_or(AverageOptions::kDefaultShardSize));
  }
  return file_of_weights(donor);
}

}  // namespace

bool asks_for_folder(const fs::path& output) { return output.native().ends_with('/'); }

Writer choose_writer(const Checkpoint& donor, OutputFormat format,
                     std::optional<uint64_t> max_shard_size, const fs::path& output) {
  Writer writer = writer_for_format(donor, format, max_shard_size, output);
  return asks_for_folder(output) ? into_folder(std::move(writer), donor) : writer;
}

Writer grown_model_writer(const Checkpoint& donor, std::optional<uint64_t> max_shard_size,
                          const fs::path& output, const std::string& new_tensor) {
  if (donor.format.name == huggingface::kFormat.name) {
    return folder_of_weights(donor, max_shard_size.value_or(AverageOptions::kDefaultShardSize));
  }
  if (donor.format.name != safetensors::kFormat.name) {
    fail(ErrorKind::unsupported,
         "the output needs {}, which the format of {} has no place for. Write the weights alone, "
         "with --format safetensors or --format state-dict",
         quote(new_tensor), quote(donor.path.native()));
  }
  return asks_for_folder(output) ? into_folder(file_of_weights(donor), donor)
                                 : file_of_weights(donor);
}

Writer adapter_folder_writer(const Checkpoint& donor, const fs::path& output) {
  if (is_named_as_torch_file(output) || output.extension() == safetensors::kFormat.suffix) {
    fail(ErrorKind::usage,
         "--lora exact changes the adapter's config, so the output must be a folder that holds "
         "both, and not {}. Give the output a name with no suffix",
         quote(output.native()));
  }
  const bool is_safetensors = donor.format.name == safetensors::kFormat.name;
  return {.keeps_the_rest = true,
          .lay_out = [&donor, is_safetensors](const Weights& /*weights*/, const Changes& changes) {
            Layout layout = donor.lay_out(changes);
            if (layout.is_folder()) return layout;
            layout.files.front().name =
                is_safetensors ? "adapter_model.safetensors" : "adapter_model.bin";
            return layout;
          }};
}

}  // namespace ckavg
