// A checkpoint that no layout describes: a folder or a zip archive of files, some of which are
// checkpoints in formats that ckavg reads.
//
// One of those parts is the main one, and its tensors keep their own names, so that keys and
// profiles apply as they would to that part alone. The names of the other parts' tensors start with
// the part's name.
#pragma once

#include <string>
#include <vector>

#include "formats/driver.h"

namespace ckavg::tree {

struct Part {
  std::string name;  ///< Its path within the tree.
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

  /// The files of the parts, each named by its path within the tree. A part that --drop-optimizer
  /// leaves out has none.
  [[nodiscard]] Layout lay_out_parts(const Changes& changes) const;

 private:
  std::vector<Part> parts_;        // The main one comes first.
  std::vector<std::string> keys_;  // What the names of each part's tensors start with.
};

/// Whether a number in a file's name looks like a step, as in "model_500.pt" but not in "q2.pt".
bool has_step_in_name(std::string_view name);

/// Opens a folder that holds one save of a training. No driver claims such a folder, since a run is
/// a folder of checkpoints too. Null if the folder holds no weights, or looks like a run.
CheckpointPtr open_folder(const Probe& probe, Scope scope);

/// A zip archive of files that torch.save wrote, as Stable-Baselines3 saves.
extern const Driver kZipDriver;

}  // namespace ckavg::tree
