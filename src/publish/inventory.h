// Treats a checkpoint as plain files, in order to tell whether it has changed, and to delete it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "model/provenance.h"
#include "store/store.h"

namespace ckavg {

/// A checkpoint's files and their versions, at one moment.
class Inventory {
 public:
  explicit Inventory(const Location& checkpoint);

  /// Returns a fresh inventory of the same files and folders. Does not look for new ones beside
  /// them.
  [[nodiscard]] Inventory retaken() const;

  [[nodiscard]] bool empty() const { return parts_.empty(); }
  [[nodiscard]] uint64_t bytes() const;
  [[nodiscard]] int64_t modified() const;  ///< The newest file's modification time.

  /// Returns each file's version, keyed by its name within the checkpoint. Links are not followed.
  [[nodiscard]] Snapshot snapshot() const;

  /// Returns the checkpoint's file or folder, or the several sibling files that make it up.
  [[nodiscard]] std::vector<Location> locations() const;

  /// Returns a digest of the files' versions, which changes on any write and differs for a copy.
  /// Returns "" if there are no files.
  [[nodiscard]] std::string versions() const;

  /// Reads every byte and returns a digest. A copy of the checkpoint has the same digest.
  [[nodiscard]] std::string read_contents(const RunOptions& options) const;

  /// Returns the total size and a checksum of sampled ranges, which include a zip's directory. This
  /// fingerprint is quick, but can miss a change. It is the key in version 1 of the stored scores
  /// and of the state of a ring (the checkpoints that ckavg tracks during training).
  [[nodiscard]] std::string read_fingerprint() const;

  /// Deletes the files. Returns false if they have changed since the inventory was taken. Deletes a
  /// link itself, and not its target.
  [[nodiscard]] bool remove() const;

 private:
  explicit Inventory(const std::vector<Location>& locations);
  void add_files(const Location& location, const Snapshot& snapshot);

  std::vector<std::pair<Location, Snapshot>> parts_;
  std::map<Location, Version> files_;  // For a link, the version is that of its target.
};

/// Returns the digest that `Inventory::read_contents` would return for files with these contents.
std::string digest_of(const Contents& contents);

/// Reads the named files of the folder `location`, and returns their sizes and checksums. An empty
/// name stands for `location` itself.
Contents read_contents(const Location& location, const std::vector<std::string>& names,
                       const RunOptions& options);

}  // namespace ckavg
