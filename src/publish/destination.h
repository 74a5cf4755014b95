#pragma once

#include <filesystem>

#include <string>
#include <vector>

#include "base/diagnostics.h"

namespace ckavg {

/// Where an output goes, checked so that publishing it loses nothing that it should not.
class Destination {
 public:
  /// `names` are those of a folder's files, or none for an output that is one file. Throws if
  /// `output` is or holds one of `inputs`, or is a folder that may not be replaced.
  Destination(const std::filesystem::path& output, const std::vector<std::string>& names,
              const std::vector<std::filesystem::path>& inputs, bool overwrite);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] Diagnostics diagnostics() const;

  /// Brings what a user added to an earlier ckavg folder into the folder that replaces it.
  void carry_over(const std::filesystem::path& staged) const;

 private:
  void check_folder(const std::vector<std::string>& names, bool overwrite);

  std::filesystem::path path_;
  std::vector<std::string> added_;
  std::vector<std::string> replaced_;  // Added too, but they would shadow the new files.
};

}  // namespace ckavg
