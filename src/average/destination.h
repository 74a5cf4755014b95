#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// Where an output goes, checked so that publishing it loses nothing that it should not.
class Destination {
 public:
  /// Throws if `output` is or holds an input, or is a folder that may not be replaced.
  Destination(const std::filesystem::path& output, const Layout& layout,
              std::span<const CheckpointPtr> inputs, bool overwrite);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Brings what a user added to an earlier ckavg folder into the folder that replaces it.
  void carry_over(const std::filesystem::path& staged) const;

 private:
  void check_folder(const Layout& layout, bool overwrite);

  std::filesystem::path path_;
  std::vector<std::string> added_;
  std::vector<std::string> replaced_;  // Added too, but they would shadow the new files.
};

}  // namespace ckavg
