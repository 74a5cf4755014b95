// Where an Orbax item keeps its arrays: bytes under keys such as "params.w/.zarray" and
// "params.w/1.0". The store is an OCDBT database or, without one, plain files below the item.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "codec/ocdbt.h"
#include "model/layout.h"

namespace ckavg::jax {

/// The value of one key of the output: its content, followed by `padding` zeros.
struct KeyedContent {
  std::string key;
  Content content;
  uint64_t padding = 0;
};

/// All the values of one array.
using ArrayContents = std::vector<KeyedContent>;

/// Returns a source for bytes that are in no range of a file, but follow from the file `origin`: a
/// value inside an index, or the zeros of an absent chunk. The source has the version of `origin`,
/// so that a change to the checkpoint shows in every tensor's sources.
SourcePtr source_derived_from(const Source& origin, std::string label, std::string bytes);

class KeyStore {
 public:
  KeyStore(std::filesystem::path folder, bool is_ocdbt);

  [[nodiscard]] bool is_ocdbt() const { return table_.has_value(); }

  /// Returns null if there is no such key. Opens the data file that holds the value.
  RecordPtr find(const std::string& key);

  /// The files that have been opened.
  [[nodiscard]] const std::map<std::string, SourcePtr>& files() const { return files_; }

  /// Lays out a store of the same kind. The files' names are relative to the item.
  [[nodiscard]] std::vector<OutputFile> lay_out(const std::vector<ArrayContents>& arrays) const;

 private:
  const SourcePtr& open(const std::string& name);

  std::filesystem::path folder_;
  std::optional<ocdbt::Table> table_;
  std::map<std::string, SourcePtr> files_;
};

}  // namespace ckavg::jax
