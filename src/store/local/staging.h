#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "os/descriptor.h"
#include "store/sink.h"

namespace ckavg {

/// A file or folder that is built under a hidden name beside its destination, and takes the
/// destination's place in one step. Unless it is published, it is removed.
///
/// The hidden folder is locked while its owner lives. One that is not locked was left by a killed
/// run, and the next Staging in the same place clears it.
class Staging {
 public:
  /// Creates the destination's parent folders if need be.
  Staging(const std::filesystem::path& destination, bool durable);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Where the new file or folder is built. It does not exist at first.
  [[nodiscard]] std::filesystem::path path() const;

  /// Starts the file `name` within the new folder or, if `name` is empty, the new file.
  [[nodiscard]] std::unique_ptr<Sink> create(const std::string& name, uint64_t size) const;

  /// Replaces whatever is at the destination. The caller has decided that it may go.
  void publish();

 private:
  void replace_folder();

  std::filesystem::path destination_;
  bool durable_;
  std::filesystem::path hidden_;
  Descriptor lock_;
};

/// Replaces a small file in one step.
void write_atomically(const std::filesystem::path& path, std::string_view bytes,
                      bool durable = true);

/// Creates a folder and its parents. If `durable`, they survive a power cut.
void create_folders(const std::filesystem::path& folder, bool durable);

/// Gives a file a second name or, where the filesystem has no hard links, a copy.
void link_or_copy(const std::filesystem::path& from, const std::filesystem::path& to);

/// Puts a folder's list of names on the disk.
void flush_folder(const std::filesystem::path& folder);

/// Whether ckavg uses `name` for unfinished work.
bool is_staging_name(std::string_view name);

}  // namespace ckavg
