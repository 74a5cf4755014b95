#include <nlohmann/json.hpp>

#include <array>

#include "frameworks/conventions.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {

// Each is defined in its own file of trainers/.
extern const Profile kTranslate, kFairseq, kLightning, kTimm, kOpenNmt, kIcefall, kEspnet, kYolo,
    kFunAsr, kSockeye, kBasicSr, kDeepSpeed, kTrainer, kAccelerate, kTensorFlow, kWeNet, kMegatron,
    kVerl, kSpeechBrain, kNemo, kKeras, kMarian, kEmaPytorch, kOrbax;

namespace {

// The first profile that recognises a checkpoint is used, so each trainer must come before any
// trainer that it builds on.
constexpr std::array kProfiles = {
    &kOrbax,   &kTranslate,   &kFairseq, &kLightning, &kTimm,       &kOpenNmt,
    &kIcefall, &kEspnet,      &kYolo,    &kFunAsr,    &kSockeye,    &kBasicSr,
    &kTrainer, &kAccelerate,  &kWeNet,   &kDeepSpeed, &kTensorFlow, &kMegatron,
    &kVerl,    &kSpeechBrain, &kNemo,    &kKeras,     &kMarian,     &kEmaPytorch};

Evidence evidence_of(const std::filesystem::path& path, const Metadata& metadata) {
  static const Json nothing = Json::object();
  const bool has_state = metadata.state && metadata.state->is_object();
  return {.path = path,
          .name = base_name(path),
          .state = has_state ? *metadata.state : nothing,
          .format = metadata.format};
}

}  // namespace

bool Evidence::has(std::string_view key) const { return state.contains(key); }

const Profile& unknown_framework() {
  using enum NameRule::Group;
  // So many scripts have copied these names that their number can be taken for the epoch.
  static const Profile profile = {
      .recognises = nullptr,
      .names = {{Name::Kind::numbered, R"(checkpoint(\d+)\.pt)", {epoch}},
                {Name::Kind::numbered, R"(checkpoint-(\d+)\.pth\.tar)", {epoch}}}};
  return profile;
}

const Profile& recognise(const std::filesystem::path& path, const Metadata& metadata) {
  const Evidence evidence = evidence_of(path, metadata);
  for (const Profile* profile : kProfiles) {
    if (profile->recognises(evidence)) return *profile;
  }
  return unknown_framework();
}

Facts read_facts(const std::filesystem::path& path, const Metadata& metadata) {
  const Evidence evidence = evidence_of(path, metadata);
  Facts facts = conventional_facts(evidence.state);
  facts.profile = &recognise(path, metadata);
  facts.is_average = !metadata.provenance.empty();
  if (!facts.profile->is_known()) add_unconventional_facts(evidence.state, facts);
  if (facts.profile->read != nullptr) facts.profile->read(evidence, facts);
  return facts;
}

}  // namespace ckavg
