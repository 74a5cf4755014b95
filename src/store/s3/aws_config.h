// AWS's config and credentials files, read by botocore's rules, since users write them for that.
#pragma once

#include <initializer_list>
#include <map>
#include <string>

namespace ckavg::s3 {

/// One profile's settings from both files. Names are in lower case, and a nested setting is named
/// with its parent, as in "s3.addressing_style".
struct AwsProfile {
  std::string name;
  std::map<std::string, std::string> settings;

  /// Keys in the credentials file come before a `credential_process`, and those in the config file
  /// after it.
  bool has_keys_in_credentials_file = false;

  /// Empty if the profile lacks the setting.
  [[nodiscard]] std::string get(const std::string& setting) const;

  /// The first of the environment variables that is set, or else the profile's setting.
  [[nodiscard]] std::string get(std::initializer_list<const char*> variables,
                                const std::string& setting) const;
};

class AwsConfig {
 public:
  /// Reads the files. It throws if the environment names a profile that neither file has.
  AwsConfig();

  /// The profile that the environment names, or else the default one, which may be empty.
  [[nodiscard]] const AwsProfile& profile() const { return profile_; }

  /// Throws if there is no such profile. `named_by` says where the name stood, for the message.
  [[nodiscard]] AwsProfile find(const std::string& name, const std::string& named_by) const;

  /// The server that is configured for "s3" or "sts", with no trailing slash. Empty for AWS itself.
  [[nodiscard]] std::string endpoint_of(const std::string& service) const;

  /// Empty if none is configured.
  [[nodiscard]] std::string region() const;

  /// The file of the certificates to trust. Empty for the system's.
  [[nodiscard]] std::string certificates() const;

 private:
  using Sections = std::map<std::string, std::map<std::string, std::string>>;

  Sections config_;  // By "profile NAME" or "services NAME".
  Sections credentials_;
  AwsProfile profile_;
};

/// Whether `text` can be part of a host's name without being able to name another host.
bool is_plain_name(const std::string& text);

/// "https://s3.eu-west-1.amazonaws.com".
std::string aws_endpoint(const std::string& service, const std::string& region);

}  // namespace ckavg::s3
