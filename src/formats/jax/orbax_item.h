// One item of an Orbax checkpoint that holds a tree of arrays:
//
//   _METADATA                          the tree: each leaf's keys, and whether it is an array
//   _sharding, array_metadatas/        how the arrays were sharded, which is copied
//   manifest.ocdbt, d/, ocdbt.*/       the arrays, or else a folder for each array
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/jax/pytree.h"
#include "formats/jax/zarr_array.h"

namespace ckavg::jax {

constexpr const char* kTreeFile = "_METADATA";

class OrbaxItem {
 public:
  struct Leaf {
    std::string label;  ///< The leaf's key in _METADATA.
    KeyPath keys;
    bool is_array = false;  ///< False for text, None and empty containers.

    /// Set by `open_arrays`, for the arrays that it opened.
    std::optional<ZarrArray> array;
  };

  /// Reads the tree, but not yet the arrays.
  explicit OrbaxItem(std::filesystem::path folder);

  /// Opens the arrays for whose leaves `is_wanted` is true. `chunks` counts their chunks.
  void open_arrays(const std::vector<bool>& is_wanted, Allowance& chunks);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::vector<Leaf>& leaves() const { return leaves_; }

  /// The files of arrays that have been opened.
  [[nodiscard]] std::vector<SourcePtr> sources() const;

  /// The names in the item's folder that hold the arrays, or that `lay_out` writes anew.
  [[nodiscard]] std::vector<std::string> own_names() const;

  /// Lays out the files of `own_names`. Each leaf has a new value or null, and may be dropped.
  [[nodiscard]] std::vector<OutputFile> lay_out(std::span<const ValuePtr> values,
                                                const std::vector<bool>& is_dropped) const;

 private:
  std::filesystem::path folder_;
  SourcePtr tree_file_;
  bool is_zarr_3_ = false;
  bool stores_every_chunk_ = false;
  bool is_ocdbt_ = false;
  std::vector<Leaf> leaves_;
  std::optional<KeyStore> store_;
};

}  // namespace ckavg::jax
