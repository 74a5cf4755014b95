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

/// An entry that has data.
struct Stored {
  std::string key;
  RecordPtr record;
  Box box;            ///< Within its variable.
  uint32_t checksum;  ///< For strings and variants, it is not that of the record's bytes.
};

struct Variable {
  std::string name;
  std::variant<Tensor, Opaque> data;
  std::vector<Stored> stored;
};

using OpenShard = std::function<SourcePtr(uint64_t shard, uint64_t shard_count)>;

/// In the order of their names.
std::vector<Variable> read_variables(const sstable::Table& table, const OpenShard& open_shard);

/// The text of a scalar string variable, verified.
std::string read_string(const Variable& variable);

/// `entry` with its data at the given place in the only shard.
std::string relocated(std::string_view entry, uint64_t offset, uint64_t size, uint32_t checksum);

std::string header_for_one_shard(std::string_view header);

/// An entry, yet to be given its place.
std::string scalar_entry(DType dtype);

}  // namespace ckavg::tensorflow
