#include "publish/folder_record.h"

namespace ckavg {

Contents contents_of(const Layout& layout) {
  Contents contents;
  for (const OutputFile& file : layout.files) {
    contents[file.name] = describe_contents(file.size, file.checksum);
  }
  return contents;
}

uint64_t add_record(const std::string& listing, Contents& contents, Draft& draft) {
  const std::string record = with_contents(listing, contents);
  const std::unique_ptr<Sink> sink = draft.create(kProvenanceFile, record.size());
  sink->write(0, record);
  sink->finish();
  contents[kProvenanceFile] = describe_contents(record.size(), checksum(Crc::crc32c, record));
  return record.size();
}

}  // namespace ckavg
