// Compares an output folder with its provenance record, which lists the files that ckavg wrote.
#pragma once

#include <string>
#include <vector>

#include "ckavg/options.h"
#include "store/store.h"

namespace ckavg {

struct EarlierOutput {
  bool has_record = false;
  bool lacks_weights = false;        ///< A weight file that the record lists is gone.
  std::vector<std::string> changed;  ///< Files that differ from what the record lists.
  std::vector<std::string> added;    ///< Files that the record does not list.
};

/// Compares `files`, a snapshot of `folder`, with the record. If `reads_files` is false, checksums
/// are not verified, so a change that keeps a file's size goes unnoticed.
EarlierOutput examine_earlier_output(const Location& folder, const Snapshot& files,
                                     bool reads_files, const RunOptions& options);

}  // namespace ckavg
