// A tree is a checkpoint in no known layout: a folder or a zip archive of files, some of which are
// checkpoints in formats that ckavg reads. Those files are the tree's parts.
//
// One part is the main part. Its tensors keep their own names, so that --key and the trainers'
// profiles apply as they would to that part alone. The names of the other parts' tensors start with
// the part's name.
#pragma once

#include <string>
#include <vector>

#include "formats/driver.h"

namespace ckavg::tree {

struct Part {
  std::string name;  ///< The part's path within the tree.
  CheckpointPtr checkpoint;

  /// Whether the part has floating arrays that are not known to be an optimizer's.
  [[nodiscard]] bool has_weights() const;

  /// Whether the part is nothing but an optimizer's state.
  [[nodiscard]] bool is_optimizer() const;
};

class Tree : public Checkpoint {
 public:
  [[nodiscard]] bool knows_its_model() const override { return main().knows_its_model(); }
  [[nodiscard]] bool stores_ties() const override { return main().stores_ties(); }
  [[nodiscard]] bool allows_new_shapes() const override { return main().allows_new_shapes(); }
  [[nodiscard]] Weights weights(const std::vector<std::string>& keys) const override;

 protected:
  /// At least one of `parts` must have weights.
  Tree(const std::filesystem::path& location, const Format& kind, std::vector<Part> parts);

  [[nodiscard]] const Checkpoint& main() const { return *parts_.front().checkpoint; }
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }

  /// Lays out the files of the parts, each named by its path within the tree. Parts that
  /// --drop-optimizer leaves out get no files.
  [[nodiscard]] Layout lay_out_parts(const Changes& changes) const;

 private:
  std::vector<Part> parts_;        // The main part comes first.
  std::vector<std::string> keys_;  // The prefix of each part's tensor names.
};

/// Whether a number in a file's name looks like a step, as in "model_500.pt" but not in "q2.pt".
bool has_step_in_name(std::string_view name);

/// Opens a folder that holds one save of a training. No driver recognises such a folder, because a
/// run is also a folder of checkpoints. Returns null if the folder holds no weights or looks like a
/// run.
CheckpointPtr open_folder(const Probe& probe, Scope scope);

/// A zip archive of files that torch.save wrote, as Stable-Baselines3 saves.
extern const Driver kZipDriver;

}  // namespace ckavg::tree
