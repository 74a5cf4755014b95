// Reads AWS's config and credentials files. Follows botocore's rules, since users write the files
// for botocore.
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

  /// Keys in the credentials file take precedence over a `credential_process`, but keys in the
  /// config file do not.
  bool has_keys_in_credentials_file = false;

  /// Returns the setting, or "" if the profile lacks it.
  [[nodiscard]] std::string get(const std::string& setting) const;

  /// Returns the first of the environment variables that is set, or else the profile's setting.
  [[nodiscard]] std::string get(std::initializer_list<const char*> variables,
                                const std::string& setting) const;
};

class AwsConfig {
 public:
  /// Reads both files. Throws if the environment names a profile that neither file has.
  AwsConfig();

  /// The profile that the environment names, or else the default one, which may be empty.
  [[nodiscard]] const AwsProfile& profile() const { return profile_; }

  /// Returns the profile `name`, and throws if there is none. `named_by` is the variable or setting
  /// that gave the name, for the error message.
  [[nodiscard]] AwsProfile find(const std::string& name, const std::string& named_by) const;

  /// Returns the endpoint configured for "s3" or "sts", with no trailing slash, or "" for AWS
  /// itself.
  [[nodiscard]] std::string endpoint_of(const std::string& service) const;

  /// Returns the configured region, or "" if there is none.
  [[nodiscard]] std::string region() const;

  /// Returns the path of the configured CA bundle, or "" for the system's.
  [[nodiscard]] std::string certificates() const;

 private:
  using Sections = std::map<std::string, std::map<std::string, std::string>>;

  Sections config_;  // Keyed by "profile NAME" or "services NAME".
  Sections credentials_;
  AwsProfile profile_;
};

/// Whether `text` can be part of a host's name without being able to name another host.
bool is_plain_name(const std::string& text);

/// Returns a URL such as "https://s3.eu-west-1.amazonaws.com".
std::string aws_endpoint(const std::string& service, const std::string& region);

}  // namespace ckavg::s3
