#include "merge/untying.h"

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "codec/json.h"
#include "merge/merged_config.h"

namespace ckavg::merging {

bool has_token_head(const BaseModel& base, const Json& task) {
  static const Pattern generating(
      "For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead");
  if (const std::optional<std::string> type = text_at(task, "task_type"))
    return type->ends_with("_LM");
  const std::string name = class_of(task).empty() ? class_of(base.config) : class_of(task);
  return name.empty() || generating.occurs_in(name);
}

std::string name_for_untied_head(const BaseModel& base, const Tie& tie) {
  const Place& head = base.places[tie.head];
  const std::string& embedding = base.places[tie.embedding].name;
  // In T5 and its kin, the setting that unties the head also changes how the head's input is
  // scaled.
  const bool is_unnamed = head.name.empty() && contains(class_of(base.config), "ForMaskedLM");
  if (at_path(base.config, "is_encoder_decoder") == true || is_unnamed) {
    fail(ErrorKind::unsupported,
         "the base {} ties its head to {}, and the inputs change the two differently. This kind of "
         "model "
         "cannot be "
         "untied by its config\n  Serve the adapter unmerged, or train it with ensure_weight_tying",
         quote(base.checkpoint.path.native()), quote(embedding));
  }
  if (head.entry) return head.name;
  const std::string own = head.name.empty() ? "lm_head.weight" : head.name;
  const bool is_nested =
      embedding.starts_with("language_model.model.") && own.starts_with("lm_head.");
  return is_nested ? "language_model." + own : own;
}

}  // namespace ckavg::merging
