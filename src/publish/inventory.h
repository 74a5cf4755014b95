// A checkpoint as files, whatever it holds: telling whether it has changed, and deleting it.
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

  /// The same files and folders as they are now. It does not look for new ones beside them.
  [[nodiscard]] Inventory retaken() const;

  [[nodiscard]] bool empty() const { return parts_.empty(); }
  [[nodiscard]] uint64_t bytes() const;
  [[nodiscard]] int64_t modified() const;  ///< Of the newest file.

  /// Each file by its name within the checkpoint. Links are not followed.
  [[nodiscard]] Snapshot snapshot() const;

  /// The checkpoint's file or folder, or the several files that stand side by side.
  [[nodiscard]] std::vector<Location> locations() const;

  /// A digest that any write changes, and so does copying. Empty if nothing is there.
  [[nodiscard]] std::string versions() const;

  /// A digest of every byte, which a copy shares.
  [[nodiscard]] std::string read_contents(const RunOptions& options) const;

  /// The size, and a checksum of samples that include a zip's directory. It is quick, and can miss
  /// a change. Version 1 of the ring's state and of the scores are keyed by it.
  [[nodiscard]] std::string read_fingerprint() const;

  /// Deletes the files, unless they have changed since. A link is deleted, and not what it leads
  /// to.
  [[nodiscard]] bool remove() const;

 private:
  explicit Inventory(const std::vector<Location>& locations);
  void add_files(const Location& location, const Snapshot& snapshot);

  std::vector<std::pair<Location, Snapshot>> parts_;
  std::map<Location, Version> files_;  // Through links.
};

/// What `Inventory::read_contents` gives for files with these contents.
std::string digest_of(const Contents& contents);

/// Reads the named files of a folder or, for the empty name, the file itself.
Contents read_contents(const Location& location, const std::vector<std::string>& names,
                       const RunOptions& options);

}  // namespace ckavg
