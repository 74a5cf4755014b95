// PREFIX.index is a sorted table of protobuf messages. The data is in PREFIX.data-0000I-of-0000N.
//
//   ""          the header: shard count (1), endianness (2), version (3)
//   a name      dtype (1), shape (2), shard (3), offset (4), size (5), masked CRC32C (6),
//               slices (7)
//   "\0"...     a slice of a partitioned variable, whose own entry has the slices and no data
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "codec/sstable.h"
#include "model/checkpoint.h"

namespace ckavg::tensorflow {

/// An index entry that has data: a whole variable, or one slice of a partitioned variable.
struct Stored {
  std::string key;
  RecordPtr record;
  Box box;            ///< The part of the variable that this entry holds.
  uint32_t checksum;  ///< For strings and variants, this differs from the CRC of the stored bytes.
};

struct Variable {
  std::string name;
  std::variant<Tensor, Opaque> data;
  std::vector<Stored> stored;
};

using OpenShard = std::function<SourcePtr(uint64_t shard, uint64_t shard_count)>;

/// Returns the variables in the index, sorted by name.
std::vector<Variable> read_variables(const sstable::Table& table, const OpenShard& open_shard);

/// Returns the text of a scalar string variable, after verifying its checksum.
std::string read_string(const Variable& variable);

/// Returns a copy of `entry` that places the data at `offset` in shard 0, with the given size and
/// checksum.
std::string relocated(std::string_view entry, uint64_t offset, uint64_t size, uint32_t checksum);

std::string header_for_one_shard(std::string_view header);

/// Returns the index entry for a scalar, with no location yet. `relocated` adds the location.
std::string scalar_entry(DType dtype);

}  // namespace ckavg::tensorflow
