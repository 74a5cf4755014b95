#include "store/s3/aws_config.h"

#include <algorithm>
#include <cctype>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::s3 {
namespace {

using Settings = std::map<std::string, std::string>;

std::string with_home(const std::string& path) {
  return path.starts_with("~/") ? environment({"HOME"}) + path.substr(1) : path;
}

std::string path_of_file(const char* variable, const char* usual) {
  const std::string named = environment({variable});
  return with_home(named.empty() ? usual : named);
}

std::string config_path() { return path_of_file("AWS_CONFIG_FILE", "~/.aws/config"); }

std::string credentials_path() {
  return path_of_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
}

// A comment starts a line, or follows a space.
std::string without_comment(const std::string& line) {
  for (size_t i = 0; (i = line.find_first_of("#;", i)) != std::string::npos; ++i) {
    if (i == 0 || line[i - 1] == ' ' || line[i - 1] == '\t') return trimmed(line.substr(0, i));
  }
  return line;
}

// In the config file, `[default]`, `[profile default]` and `[profile "default"]` are the same.
std::string normal_heading(const std::string& heading) {
  const size_t space = heading.find_first_of(" \t");
  if (space == std::string::npos) return heading == "default" ? "profile default" : heading;
  std::string name = trimmed(heading.substr(space));
  std::erase_if(name, [](char c) { return c == '"' || c == '\''; });
  return heading.substr(0, space) + ' ' + name;
}

// The syntax is that of Python's configparser. A line that is indented further than the setting
// before it belongs to that setting.
std::map<std::string, Settings> read_sections(const std::string& path, bool is_config) {
  std::map<std::string, Settings> sections;
  if (!is_file(path)) return sections;
  std::string text = read_small_file(path);
  if (contains(text, {"\0", 1})) {
    fail(ErrorKind::usage, "{} is not UTF-8 text. Was it saved as UTF-16?", quote(path));
  }
  std::ranges::replace(text, '\r', '\n');
  Settings* section = nullptr;
  std::string parent;
  size_t parents_indent = 0;
  for (const std::string& whole_line : split(text, '\n')) {
    const std::string line = trimmed(whole_line);
    if (without_comment(line).empty()) continue;
    if (line.starts_with('[') && contains(line, "]")) {
      const std::string heading = trimmed(line.substr(1, line.find(']') - 1));
      section = &sections[is_config ? normal_heading(heading) : heading];
      parent.clear();
      continue;
    }
    const size_t separator = line.find_first_of("=:");
    if (section == nullptr || separator == std::string::npos) continue;
    const std::string name = lowercase(trimmed(line.substr(0, separator)));
    std::string value = trimmed(line.substr(separator + 1));
    if (name != "credential_process") value = without_comment(value);
    const size_t indent = whole_line.find_first_not_of(" \t");
    if (!parent.empty() && indent > parents_indent) {
      (*section)[fmt::format("{}.{}", parent, name)] = value;
      continue;
    }
    parent = value.empty() ? name : "";
    parents_indent = indent;
    (*section)[name] = value;
  }
  return sections;
}

}  // namespace

bool is_plain_name(const std::string& text) {
  static const Pattern plain(R"([A-Za-z0-9][A-Za-z0-9._-]*)");
  return text.size() < 256 && plain.match(text).has_value();
}

std::string aws_endpoint(const std::string& service, const std::string& region) {
  return fmt::format("https://{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

std::string AwsProfile::get(const std::string& setting) const {
  const auto found = settings.find(setting);
  return found == settings.end() ? "" : found->second;
}

std::string AwsProfile::get(std::initializer_list<const char*> variables,
                            const std::string& setting) const {
  const std::string named = trimmed(environment(variables));
  return named.empty() ? get(setting) : named;
}

AwsConfig::AwsConfig()
    : config_(read_sections(config_path(), true)),
      credentials_(read_sections(credentials_path(), false)) {
  const char* variable =
      environment({"AWS_DEFAULT_PROFILE"}).empty() ? "AWS_PROFILE" : "AWS_DEFAULT_PROFILE";
  const std::string name = trimmed(environment({variable}));
  profile_ = find(name.empty() ? "default" : name, variable);
}

AwsProfile AwsConfig::find(const std::string& name, const std::string& named_by) const {
  const auto in_config = config_.find("profile " + name);
  const auto in_credentials = credentials_.find(name);
  if (in_config == config_.end() && in_credentials == credentials_.end() && name != "default") {
    fail(ErrorKind::usage, "{} names the profile {}, which is in neither {} nor {}", named_by,
         quote(name), quote(config_path()), quote(credentials_path()));
  }
  AwsProfile found{.name = name};
  if (in_credentials != credentials_.end()) found.settings = in_credentials->second;
  found.has_keys_in_credentials_file = !found.get("aws_access_key_id").empty();
  if (in_config != config_.end()) {
    found.settings.insert(in_config->second.begin(), in_config->second.end());
  }
  return found;
}

std::string AwsConfig::endpoint_of(const std::string& service) const {
  const std::string ignores =
      profile_.get({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}, "ignore_configured_endpoint_urls");
  if (lowercase(ignores) == "true") return {};
  std::string variable = "AWS_ENDPOINT_URL_" + service;
  std::ranges::transform(variable, variable.begin(),
                         [](unsigned char c) { return std::toupper(c); });
  std::string endpoint = trimmed(environment({variable.c_str(), "AWS_ENDPOINT_URL"}));
  if (const std::string name = profile_.get("services"); endpoint.empty() && !name.empty()) {
    const auto services = config_.find("services " + name);
    if (services == config_.end()) {
      fail(ErrorKind::usage, "the profile {} names the section [services {}], which {} lacks",
           quote(profile_.name), printable(name), quote(config_path()));
    }
    endpoint = AwsProfile{.settings = services->second}.get(service + ".endpoint_url");
  }
  if (endpoint.empty()) endpoint = profile_.get("endpoint_url");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const std::string scheme = lowercase(endpoint.substr(0, endpoint.find("://")));
  if (!endpoint.empty() && (!contains(endpoint, "://") || !is_one_of(scheme, {"https", "http"}))) {
    fail(ErrorKind::usage,
         "AWS_ENDPOINT_URL, or the profile's endpoint_url, must start with https:// or http://");
  }
  return endpoint.replace(0, scheme.size(), scheme);
}

std::string AwsConfig::region() const {
  const std::string region = profile_.get({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region");
  if (!region.empty() && (!is_plain_name(region) || contains(region, "."))) {
    fail(ErrorKind::usage, "{} is not a region. Check AWS_REGION", quote(region));
  }
  return region;
}

std::string AwsConfig::certificates() const {
  return with_home(profile_.get({"AWS_CA_BUNDLE"}, "ca_bundle"));
}

}  // namespace ckavg::s3
