#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/tensorflow/bundle_index.h"

namespace ckavg::tensorflow {

/// Lays out an index and one data shard, with the entries of an existing index.
class BundleWriter {
 public:
  BundleWriter(std::string prefix, sstable::Table table);

  /// Adds a variable with its new `value`, or as a copy if `value` is null. Variables are stored in
  /// the order in which they are added.
  void add(const Variable& variable, const ValuePtr& value);

  /// Adds a scalar with the value 0. The index need not have an entry called `name` yet.
  void add_zero(const std::string& name, DType dtype);

  Layout finish() &&;

 private:
  struct Placement {
    std::string key;
    std::optional<uint32_t> checksum;  // Set for a copy. The engine computes the others.
  };

  void place(Placement placement, const Content& content);

  std::string prefix_;
  sstable::Table table_;
  OutputFile data_;
  std::vector<Placement> placements_;  // One for each range of the data.
};

}  // namespace ckavg::tensorflow
