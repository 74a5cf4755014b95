#include "formats/dcp/integrity_file.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "codec/json.h"

namespace ckavg::dcp {

bool has_integrity_file(const std::filesystem::path& folder) {
  return at_path(read_json_if_sound(folder / kIntegrityFile), "files").is_object();
}

void add_integrity_file(Layout& layout) {
  const auto hashes = std::make_shared<std::map<std::string, std::string>>();
  for (OutputFile& file : layout.files) {
    if (contains(file.name, "/")) continue;
    // A hash has a fixed length, so the list's final size is known before any hash is.
    std::string& hash = (*hashes)[file.name] = std::string(64, '0');
    file.take_sha256 = [hashes, &hash](std::string found) { hash = std::move(found); };
  }
  const auto text = [hashes] { return to_text({{"algorithm", "sha256"}, {"files", *hashes}}, 2); };
  layout.files.push_back({.name = kIntegrityFile,
                          .size = text().size(),
                          .frame = [text](const OutputFile& /*self*/, const Layout& /*all*/) {
                            return std::vector<Patch>{{0, text()}};
                          }});
}

}  // namespace ckavg::dcp
