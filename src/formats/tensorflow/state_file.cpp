#include "formats/tensorflow/state_file.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::tensorflow {
namespace {

// Consumes a C escape sequence from the start of `text`, and returns the decoded character. The
// caller has already consumed the backslash.
std::string take_escape(std::string_view& text) {
  const bool hexadecimal = text.starts_with('x');
  const std::string_view digits = text.substr(hexadecimal ? 1 : 0, hexadecimal ? 2 : 3);
  uint8_t byte = 0;
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), byte, hexadecimal ? 16 : 8);
  if (error == std::errc()) {
    text.remove_prefix(static_cast<size_t>(end - text.data()));
    return {static_cast<char>(byte)};
  }
  const size_t known =
      text.empty() ? std::string_view::npos : std::string_view("\\\"'nrt").find(text.front());
  if (known == std::string_view::npos) return "\\";  // As in a Windows path that someone typed.
  text.remove_prefix(1);
  return {std::string_view("\\\"'\n\r\t")[known]};
}

std::string base_name_in(std::string_view line) {
  const size_t open = line.find_first_of("\"'");
  std::string path;
  for (std::string_view rest = line.substr(std::min(open, line.size() - 1) + 1); !rest.empty();) {
    const char c = rest.front();
    rest.remove_prefix(1);
    if (c == line[open]) return path.substr(path.find_last_of("/\\") + 1);
    path += c == '\\' ? take_escape(rest) : std::string(1, c);
  }
  fail(ErrorKind::corrupt, "the line {} has no path in quotes", quote(line));
}

}  // namespace

RunState parse_state(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  RunState state;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    std::string field(line.substr(0, line.find(':')));
    std::erase_if(field, [](char c) { return c == ' ' || c == '\t'; });
    if (field == "model_checkpoint_path") state.latest = base_name_in(line);
    if (field == "all_model_checkpoint_paths") state.all.push_back(base_name_in(line));
  }
  return state;
}

RunState read_state(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kStateFile;
  if (!is_file(file)) return {};
  return in_file(file.native(),
                 [&] { return parse_state(read_small_file(file, limits::kTensorFlowMessage)); });
}

std::string state_naming(std::string_view prefix) {
  std::string escaped;
  for (const char c : prefix) {
    const auto byte = static_cast<unsigned char>(c);
    escaped +=
        byte < 0x20 || c == '"' || c == '\\' ? fmt::format("\\{:03o}", byte) : std::string(1, c);
  }
  return fmt::format("model_checkpoint_path: \"{0}\"\nall_model_checkpoint_paths: \"{0}\"\n",
                     escaped);
}

}  // namespace ckavg::tensorflow
