// Tells what in an output folder is as ckavg wrote it.
#pragma once

#include <string>
#include <vector>

#include "ckavg/options.h"
#include "store/store.h"

namespace ckavg {

struct EarlierOutput {
  bool has_record = false;
  bool lacks_weights = false;        ///< A file of weights that the record lists is gone.
  std::vector<std::string> changed;  ///< The record lists them, and they now hold something else.
  std::vector<std::string> added;    ///< The record does not list them.
};

/// `files` is a snapshot of `folder`. Unless `reads_files`, only a change of size is noticed.
EarlierOutput examine_earlier_output(const Location& folder, const Snapshot& files,
                                     bool reads_files, const RunOptions& options);

}  // namespace ckavg
