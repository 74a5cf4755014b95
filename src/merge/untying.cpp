#include "merge/untying.h"

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "codec/json.h"
#include "frameworks/token_tables.h"
#include "merge/merged_config.h"

namespace ckavg::merging {

bool has_token_head(const Json& base, const Json& task) {
  static const Pattern generating(
      "For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead|For.*(To|2)Text|MTModel|"
      "Decoder$|"
      "^ShieldGemma");
  if (const std::optional<std::string> type = text_at(task, "task_type"))
    return type->ends_with("_LM");
  const std::string name = class_of(task).empty() ? class_of(base) : class_of(task);
  return name.empty() || generating.occurs_in(name);
}

std::string name_for_untied_head(const BaseModel& base, const Tie& tie, Diagnostics& found) {
  const Place& head = base.places[tie.head];
  const std::string& embedding = base.places[tie.embedding].name;
  const std::string& expected = base.tokens.head_name;
  if (ties_more_than_head(base.config)) {
    fail(ErrorKind::unsupported,
         "the base {} ties its head to {}, and the inputs change the two differently. This kind of "
         "model cannot be untied by its config\n  Serve the adapter unmerged, or train it with "
         "ensure_weight_tying",
         quote(base.checkpoint.path.native()), quote(embedding));
  }
  if (head.entry) return head.name;
  // An input names the head as in memory, where "language_model.lm_head" may be just "lm_head".
  if (!head.name.empty()) return expected.ends_with('.' + head.name) ? expected : head.name;
  if (base.config.contains("auto_map") && !base.tokens.lone_bias) {
    found.add(Code::tied_head,
              "the output needs a head of its own, and has it under the usual name {}. The base {} "
              "has its own code, so check that the output loads with no missing tensor",
              quote(expected), quote(base.checkpoint.path.native()));
  }
  return expected;
}

}  // namespace ckavg::merging
