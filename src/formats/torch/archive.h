// The two containers of torch.save. Both hold one pickle, and the storages that it names by key.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "codec/pickle.h"
#include "model/layout.h"

namespace ckavg::pytorch {

struct Archive {
  bool legacy = false;
  RecordPtr pickle;
  RecordPtr provenance;  ///< May be null.

  /// The same record for each call with a key, or null if there is no such storage.
  std::function<RecordPtr(std::string_view key)> find_storage;

  /// What is carried over unread: a zip's other records, or the pickles before a legacy file's own.
  std::map<std::string, RecordPtr> extras;
};

struct OutputStorage {
  std::string key;
  Content content;
  uint64_t element_size;
};

bool is_zip(std::string_view head);
bool is_legacy(std::string_view head);

/// Reads the zip that takes `size` bytes of `source` from `start`.
Archive read_zip(const SourcePtr& source, uint64_t start, uint64_t size);
Archive read_legacy(const SourcePtr& source);

/// These take the extras from `donor`. An empty `provenance` is left out.
OutputFile lay_out_zip(const Archive& donor, const RecordPtr& pickle,
                       const std::vector<OutputStorage>& storages, const std::string& provenance);
OutputFile lay_out_legacy(const Archive& donor, const RecordPtr& pickle,
                          std::vector<OutputStorage> storages);

}  // namespace ckavg::pytorch
