// The two container formats of torch.save: zip and legacy. Each holds one pickle, and the storages
// that the pickle refers to by key.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "codec/pickle.h"
#include "codec/zip.h"
#include "model/layout.h"

namespace ckavg::pytorch {

struct Archive {
  bool legacy = false;
  RecordPtr pickle;
  RecordPtr provenance;  ///< May be null.

  /// Returns a storage's byte range, or null if there is no such storage. Calls with the same key
  /// return the same pointer.
  std::function<RecordPtr(std::string_view key)> find_storage;

  /// For a zip: its reader, and the name of the folder that holds the members, with its slash.
  std::shared_ptr<zip::Reader> zip;
  std::string folder;

  /// Data that is copied to the output unparsed: a zip's other members, or the pickles that precede
  /// a legacy file's main pickle.
  std::map<std::string, RecordPtr> extras;
};

struct OutputStorage {
  std::string key;
  Content content;
  uint64_t element_size;
};

bool is_zip(std::string_view head);
bool is_legacy(std::string_view head);

/// Reads the zip that occupies `size` bytes of `source`, from offset `start`.
Archive read_zip(const SourcePtr& source, uint64_t start, uint64_t size);
Archive read_legacy(const SourcePtr& source);

/// Both functions copy the `extras` of `donor` into the output. An empty `provenance` is left out.
OutputFile lay_out_zip(const Archive& donor, const RecordPtr& pickle,
                       const std::vector<OutputStorage>& storages, const std::string& provenance);
OutputFile lay_out_legacy(const Archive& donor, const RecordPtr& pickle,
                          std::vector<OutputStorage> storages);

}  // namespace ckavg::pytorch
