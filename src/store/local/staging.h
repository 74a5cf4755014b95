#pragma once

#include <filesystem>
#include <string_view>

#include "os/descriptor.h"

namespace ckavg::local {

/// A hidden folder for unfinished work. Destroying it does what `clear_dead_staging` would do if
/// its owner had been killed at that point. staging.cpp says what that is.
class Staging {
 public:
  /// It is made in `folder`, which must exist. Errors speak of `destination`.
  Staging(const std::filesystem::path& folder, const std::filesystem::path& destination);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path built() const;
  [[nodiscard]] std::filesystem::path set_aside() const;
  [[nodiscard]] std::filesystem::path ready() const;

  /// Moves all that `subfolder` holds out beside the staging folder. It replaces nothing.
  [[nodiscard]] bool move_out(const std::filesystem::path& subfolder) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

/// Clears the staging folders in `folder` whose owners are certain to be dead.
void clear_dead_staging(const std::filesystem::path& folder);

bool is_staging_name(std::string_view name);

}  // namespace ckavg::local
