#include "compat/thumt.h"

#include "formats/torch/torch_file.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

Layout lay_out_bundle(const Checkpoint& donor, Changes changes) {
  changes.restart_as = "average-0";
  return donor.lay_out(changes);
}

Layout lay_out_torch_file(const Checkpoint& donor, const Weights& weights, const Changes& changes) {
  OutputFile file =
      pytorch::lay_out_weights(named_values(donor, weights, changes.values),
                               pytorch::Loader::python, changes.provenance, {"step", "epoch"});
  file.name = "average-0.pt";
  return Layout::single(std::move(file));
}

void add_settings(const fs::path& run, Layout& layout) {
  for (const std::string& name : list_folder(run)) {
    if (name.ends_with(".json") && !name.starts_with("ckavg")) {
      layout.files.push_back(OutputFile::copy_of(name, open_input(run / name)));
    }
  }
}

}  // namespace

Writer thumt_writer(const Checkpoint& donor) {
  const bool is_bundle = donor.format.name == "tensorflow";
  return {.keeps_the_rest = is_bundle,
          .lay_out = [&donor, is_bundle](const Weights& weights, const Changes& changes) {
            Layout layout = is_bundle ? lay_out_bundle(donor, changes)
                                      : lay_out_torch_file(donor, weights, changes);
            add_settings(place_of(donor.path).parent_path(), layout);
            return layout;
          }};
}

}  // namespace ckavg
