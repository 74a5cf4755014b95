#include "store/record.h"

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

std::string Record::read(const Limit& limit) const {
  in_file(source->label(), [&] { limit.check(size); });
  std::string bytes = source->read(offset, size);
  if (crc != Crc::none) verify(ckavg::checksum(crc, bytes));
  return bytes;
}

void Record::verify(uint32_t found) const {
  if (found == checksum) return;
  // A checksum also fails if the file is being rewritten. Report that case as a change, not as
  // damage.
  source->check_unchanged();
  fail(ErrorKind::corrupt,
       "{} is damaged: record {} should have the checksum {:08x}, but its bytes give {:08x}. "
       "Restore the file from a copy, or leave it out",
       quote(source->label()), quote(name), checksum, found);
}

RecordPtr whole_record(const SourcePtr& source) {
  return std::make_shared<Record>(
      Record{.source = source, .name = source->label(), .size = source->size()});
}

}  // namespace ckavg
