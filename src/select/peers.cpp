#include "select/peers.h"

#include <map>

#include "formats/open.h"
#include "select/names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using Kind = Name::Kind;
using Members = std::vector<Member>;

std::vector<std::string> texts_of(const Members& members) {
  std::vector<std::string> texts;
  for (const Member& member : members) texts.push_back(member.text);
  return texts;
}

}  // namespace

void assign_names(Members& members, const Profile& profile) {
  const std::vector<std::string> texts = texts_of(members);
  std::vector<Name> names = read_names(texts);
  apply_rules(profile, texts, names);
  for (size_t i = 0; i < members.size(); ++i) members[i].name = std::move(names[i]);
}

std::vector<SchemeGroup> group_by_scheme(Members& members) {
  std::map<std::string, SchemeGroup> by_scheme;
  for (Member& member : members) {
    if (member.name.kind == Kind::ordinary) continue;
    by_scheme[member.is_numbered() ? member.name.scheme : '/' + member.text].push_back(&member);
  }
  std::vector<SchemeGroup> groups;
  for (auto& [scheme, group] : by_scheme) {
    std::ranges::stable_sort(group, std::greater(),
                             [](const Member* m) -> const auto& { return m->name.order; });
    groups.push_back(std::move(group));
  }
  std::ranges::stable_sort(groups, std::greater(), [](const SchemeGroup& group) {
    return std::pair(group.front()->is_numbered(), group.size());
  });
  return groups;
}

bool are_checkpoints(const SchemeGroup& group) {
  return any_of_sample(group, [](const Member* member) {
    return member->is_tree() || looks_like_checkpoint(member->path);
  });
}

void reclassify_false_averages(Members& members) {
  const std::vector<SchemeGroup> groups = group_by_scheme(members);
  const auto is_series = [](const SchemeGroup& group) {
    return group.front()->is_numbered() && are_checkpoints(group);
  };
  const auto says_average = [](const Member& m) { return m.name.kind == Kind::average; };
  if (std::ranges::none_of(members, says_average) || std::ranges::any_of(groups, is_series)) return;
  const auto is_labelled = [](const Member& m) { return m.name.step || m.name.epoch; };
  const bool has_others = std::ranges::any_of(groups, [](const SchemeGroup& group) {
    return group.front()->name.kind == Kind::unnumbered && are_checkpoints(group);
  });
  std::map<std::set<std::string>, size_t> numbered;  // How many, by the words of their names.
  for (const Member& member : members) {
    if (says_average(member) && !member.name.order.empty() && (is_labelled(member) || !has_others))
      ++numbered[member.name.words];
  }
  for (Member& member : members) {
    if (says_average(member) && numbered[member.name.words] > 1)
      member.name.kind = member.name.order.empty() ? Kind::unnumbered : Kind::numbered;
  }
}

std::optional<Error> find_unsupported(const fs::path& path) {
  if (!is_file(path) && !is_folder(path)) return std::nullopt;
  std::optional<Error> refusal = unsupported_layout(path);
  if (refusal || !is_folder(path)) return refusal;
  for (const std::string& child : list_folder(path)) {
    if (!refusal && is_folder(path / child)) refusal = unsupported_layout(path / child);
  }
  return refusal;
}

}  // namespace ckavg
