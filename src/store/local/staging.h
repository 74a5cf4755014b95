#pragma once

#include <filesystem>
#include <string_view>

#include "os/descriptor.h"

namespace ckavg::local {

/// A hidden folder for unfinished work. The destructor finishes or undoes that work, exactly as
/// `clear_dead_staging` would if the owner had been killed. staging.cpp describes the layout.
class Staging {
 public:
  /// Creates the staging folder in `folder`, which must exist. Error messages name `destination`.
  Staging(const std::filesystem::path& folder, const std::filesystem::path& destination);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path built() const;
  [[nodiscard]] std::filesystem::path set_aside() const;
  [[nodiscard]] std::filesystem::path ready() const;

  /// Moves the entries of `subfolder` into the staging folder's parent. Never replaces an existing
  /// name, and returns false on failure.
  [[nodiscard]] bool move_out(const std::filesystem::path& subfolder) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

/// Clears the staging folders in `folder` whose owners are certain to be dead.
void clear_dead_staging(const std::filesystem::path& folder);

bool is_staging_name(std::string_view name);

}  // namespace ckavg::local
