#include "frameworks/naming.h"

#include <vector>

#include "base/pattern.h"
#include "base/text.h"

namespace ckavg {
namespace {

using Kind = Name::Kind;

// `groups` has a letter for each group of the pattern:
//   s step   e epoch   o offset in the epoch   m metric's name   v its value
//   p a prefix that tells series apart         k key=value pairs
struct Scheme {
  std::string_view series;
  Kind kind;
  Pattern pattern;
  std::string_view groups;
};

// The first that matches counts. To teach ckavg a framework, add its rows here.
const std::vector<Scheme>& schemes() {
  static const std::vector<Scheme> table = {
      {"", Kind::other,
       Pattern(R"(\..*|tmp[-_.].*|recovery-.*|.*[._]te?mp(?:\..*)?|checkpoint\.pth)"), ""},
      // fairseq and pytorch/translate
      {"fairseq", Kind::numbered, Pattern(R"(checkpoint(\d+)(?:_end)?\.pt)"), "e"},
      {"fairseq", Kind::numbered, Pattern(R"(checkpoint_(\d+)_(\d+)\.pt)"), "es"},
      {"fairseq", Kind::numbered, Pattern(R"(checkpoint(\d+)_(\d+)\.pt)"), "eo"},
      {"fairseq", Kind::copy, Pattern(R"(checkpoint\.best_(.+)_(-?\d+\.?\d*)\.pt)"), "mv"},
      {"fairseq", Kind::copy, Pattern(R"(checkpoint_(?:last|best)\.pt)"), ""},
      // transformers' Trainer
      {"trainer", Kind::numbered, Pattern(R"(checkpoint-(\d+))"), "s"},
      // icefall
      {"icefall", Kind::numbered, Pattern(R"(epoch-(\d+)\.pt)"), "e"},
      {"icefall", Kind::numbered, Pattern(R"(checkpoint-(\d+)\.pt)"), "s"},
      {"icefall", Kind::copy, Pattern(R"(best-(?:train|valid)-loss\.pt)"), ""},
      // timm
      {"timm", Kind::numbered, Pattern(R"(checkpoint-(\d+)\.pth\.tar)"), "e"},
      {"timm", Kind::copy, Pattern(R"((?:last|model_best)\.pth\.tar)"), ""},
      // OpenNMT-py
      {"opennmt", Kind::numbered, Pattern(R"((.+)_step_(\d+)\.pt)"), "ps"},
      // ESPnet 2 and 1
      {"espnet", Kind::numbered, Pattern(R"((\d+)epoch\.pth)"), "e"},
      {"espnet", Kind::copy, Pattern(R"((?:latest|\w+\.\w+\.best)\.pth)"), ""},
      {"espnet", Kind::numbered, Pattern(R"(snapshot\.ep\.(\d+))"), "e"},
      {"espnet", Kind::numbered, Pattern(R"(snapshot\.iter\.(\d+))"), "s"},
      // Other tools' averages
      {"", Kind::average,
       Pattern(R"((?:[^=]*[-_.])?(?:avg|ave|averaged?|soup)(?:[-_.\d][^=]*)?)"
               R"(\.(?:pt|pth|tar|ckpt|bin|safetensors))"),
       ""},
      // Lightning
      {"lightning", Kind::copy, Pattern(R"((?:(?:last|best)(?:-v\d+)?|\D*)\.ckpt)"), ""},
      {"lightning", Kind::numbered, Pattern(R"((.*)\.ckpt)"), "k"},
      // Any other
      {"", Kind::guessed, Pattern(R"((\D*)(\d+)(\D*))"), "psp"},
      {"", Kind::guessed, Pattern(R"((.*?(?:step|iter|iteration|update)s?[-_=]?)(\d+).*)"), "ps"},
      {"", Kind::guessed, Pattern(R"((.*?(?:epoch|ep)[-_=]?)(\d+).*)"), "pe"},
      {"", Kind::guessed, Pattern(R"((.*[-_])(\d+)(\.[a-z.]+)?)"), "psp"},
  };
  return table;
}

// Lightning's names are templates, such as "epoch=3-step=400-val_loss=0.21".
void read_pairs(const std::string& text, Name& name) {
  static const Pattern pair(R"(([A-Za-z_][\w/]*)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?))");
  for (const Pattern::Groups& found : pair.find_all(text)) {
    if (found[0] == "step") {
      name.step = parse_integer(found[1]);
    } else if (found[0] == "epoch") {
      name.epoch = parse_integer(found[1]);
    } else if (const std::optional<double> value = parse_number(found[1])) {
      name.metrics[found[0]] = *value;
    }
  }
  // What is left of the template tells two callbacks, or a rerun's "-v1", from the first series.
  static const Pattern word(R"((?:e[-+]?\d+)|=-?(?:nan|inf)|([A-Za-z_]+))");
  for (const Pattern::Groups& found : word.find_all(text)) name.series += found[0];
}

void apply(char meaning, const std::string& text, std::string& metric, Name& name) {
  switch (meaning) {
    case 's': name.step = parse_integer(text); break;
    case 'e': name.epoch = parse_integer(text); break;
    case 'o': name.offset = parse_integer(text).value_or(Name::kEndOfEpoch); break;
    case 'm': metric = text; break;
    case 'v': name.metrics[metric] = parse_number(text).value_or(0); break;
    case 'p': name.series += '/' + text; break;
    default: read_pairs(text, name);
  }
}

}  // namespace

Name parse_name(std::string_view name) {
  for (const Scheme& scheme : schemes()) {
    const std::optional<Pattern::Groups> groups = scheme.pattern.match(name);
    if (!groups) continue;
    Name parsed{.kind = scheme.kind, .series = std::string(scheme.series)};
    std::string metric;
    for (size_t i = 0; i < groups->size(); ++i) {
      apply(scheme.groups[i], (*groups)[i], metric, parsed);
    }
    return parsed;
  }
  return {};
}

}  // namespace ckavg
