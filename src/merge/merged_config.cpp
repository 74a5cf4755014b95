#include "merge/merged_config.h"

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/huggingface/config_edits.h"
#include "store/files.h"

namespace ckavg::merging {
namespace {

// Returns the name of the class that loads the model with its new head, or an empty string if the
// configs do not say.
std::string class_for_task(const Json& base, const Json& task) {
  static const Pattern ending("(For[A-Z].*|LMHeadModel|WithLMHeadModel|Model)$");
  static const std::map<std::string, std::string> endings = {
      {"SEQ_CLS", "ForSequenceClassification"},
      {"TOKEN_CLS", "ForTokenClassification"},
      {"QUESTION_ANS", "ForQuestionAnswering"}};
  const auto known = endings.find(text_at(task, "task_type").value_or(""));
  if (known == endings.end() || !ending.occurs_in(class_of(base))) return class_of(task);
  return ending.replace(class_of(base), "") + known->second;
}

// A config says how many labels there are only by naming each label.
void describe_head(uint64_t labels, const Json& base, const Json& task, OrderedJson& config) {
  if (const std::string name = class_for_task(base, task); !name.empty())
    config["architectures"] = {name};
  for (const char* key : {"problem_type", "pad_token_id"}) {
    if (!at_path(task, key).is_null()) config[key] = task.at(key);
  }
  OrderedJson::object_t names;
  OrderedJson::object_t numbers;
  for (uint64_t i = 0; i < labels; ++i) {
    const Json& given = at_path(task, "id2label");
    const std::string key = std::to_string(i);
    const bool is_named =
        given.size() == labels && given.contains(key) && given.at(key).is_string();
    const std::string name = is_named ? given.at(key).get<std::string>() : "LABEL_" + key;
    // Appending directly avoids the search for a repeated key.
    names.emplace_back(key, name);
    if (!is_named) numbers.emplace_back(name, i);
  }
  config["id2label"] = std::move(names);
  config["label2id"] =
      numbers.empty() ? OrderedJson(at_path(task, "label2id")) : OrderedJson(numbers);
  config.erase("num_labels");
  config.erase("_num_labels");
}

}  // namespace

std::string class_of(const Json& config) {
  return text_at(config, "architectures/-1")
      .value_or(text_at(config, "auto_mapping/base_model_class").value_or(""));
}

std::string merged_config(const BaseModel& base, const ConfigChanges& changes,
                          std::optional<DType> cast) {
  std::string text = without_byte_order_mark(read_small_file(base.config_file));
  if (cast) text = huggingface::with_dtype(text, *cast);
  if (changes.unties_head) text = huggingface::with_untied_head(text);
  if (changes.vocabulary)
    text = huggingface::with_vocabulary_size(text, changes.vocabulary->first,
                                             changes.vocabulary->second);
  if (!changes.labels) return text;
  OrderedJson config = OrderedJson::parse(text, nullptr, false);
  if (!config.is_object()) {
    fail(ErrorKind::unsupported,
         "{} has a number that is not finite, so the new head's labels cannot be added to it",
         quote(base.config_file.native()));
  }
  describe_head(*changes.labels, base.config, changes.task, config);
  return to_text(config, 2) + '\n';
}

}  // namespace ckavg::merging
