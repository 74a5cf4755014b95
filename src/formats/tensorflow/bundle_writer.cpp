#include "formats/tensorflow/bundle_writer.h"

#include "formats/tensorflow/bundle_files.h"

namespace ckavg::tensorflow {

BundleWriter::BundleWriter(std::string prefix, sstable::Table table)
    : prefix_(std::move(prefix)),
      table_(std::move(table)),
      data_{.name = prefix_ + shard_suffix(0, 1)} {
  table_[""] = header_for_one_shard(table_[""]);
}

void BundleWriter::add(const Variable& variable, const ValuePtr& value) {
  for (const Stored& part : variable.stored) {
    if (value) {
      place({part.key, std::nullopt}, Elements{value, part.box, row_major(part.box.extent.size())});
    } else {
      place({part.key, part.checksum}, part.record);
    }
  }
}

void BundleWriter::add_zero(const std::string& name, DType dtype) {
  table_[name] = scalar_entry(dtype);
  place({name, std::nullopt},
        whole_record(source_from_bytes(name, std::string(size_of(dtype), '\0'))));
}

void BundleWriter::place(Placement placement, const Content& content) {
  data_.ranges.push_back({data_.size, content, placement.checksum ? Crc::none : Crc::crc32c});
  data_.size += size_of(content);
  placements_.push_back(std::move(placement));
}

Layout BundleWriter::finish() && {
  // Checksums have a fixed width, so the index has its final size before they are known.
  const auto write_index = [table = std::move(table_),
                            placements = std::move(placements_)](const OutputFile& data) {
    sstable::Table placed = table;
    for (size_t i = 0; i < placements.size(); ++i) {
      const Range& range = data.ranges[i];
      std::string& entry = placed.at(placements[i].key);
      entry = relocated(entry, range.offset, size_of(range.content),
                        placements[i].checksum.value_or(range.checksum));
    }
    return sstable::write(placed);
  };
  OutputFile index{.name = prefix_ + ".index", .size = write_index(data_).size()};
  index.frame = [write_index](const OutputFile& /*self*/, const Layout& all) {
    return std::vector<Patch>{{0, write_index(all.files.front())}};
  };
  Layout layout = Layout::single(std::move(data_));
  layout.files.push_back(std::move(index));
  return layout;
}

}  // namespace ckavg::tensorflow
