#include "commands/merge/mergekit_file.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/checksum.h"
#include "base/fail.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "commands/merge/setting.h"
#include "store/files.h"

namespace ckavg::mergekit {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Settings = std::map<std::string, Setting>;

struct KnownMethod {
  std::string_view name;
  Method method;
  bool normalizes;  // The default of the parameter `normalize`.
  std::array<std::string_view, 5> parameters;

  [[nodiscard]] bool reads(std::string_view parameter) const {
    return std::ranges::count(parameters, parameter) > 0;
  }
};

constexpr std::array<std::string_view, 5> kOfSparseMethods = {"weight", "density", "lambda",
                                                              "normalize", "rescale"};
constexpr auto kMethods = std::to_array<KnownMethod>({
    {"linear", Method::mean, true, {"weight", "normalize"}},
    {"task_arithmetic", Method::mean, false, {"weight", "lambda", "normalize"}},
    {"slerp", Method::slerp, true, {"t"}},
    {"model_stock", Method::model_stock, true, {"filter_wise"}},
    {"ties", Method::ties, true, kOfSparseMethods},
    {"dare_linear", Method::dare_linear, false, kOfSparseMethods},
    {"dare_ties", Method::dare_ties, false, kOfSparseMethods},
});

// A model that the file names as "MODEL" or "MODEL+ADAPTER", with that model's parameters.
struct Model {
  std::string written;
  fs::path path;
  fs::path adapter;
  Settings settings;
};

// Resolves a model's name to a folder relative to the working directory if one exists, and
// otherwise to a repository on the Hub.
fs::path location_of(const std::string& name) {
  static const Pattern repository(R"(\w[\w.-]*(/[\w.-]+)?(@.+)?)");
  if (is_url(name) || !repository.match(name)) return without_secrets(name);
  const bool is_local =
      is_taken(name) || (contains(name, "/") && is_folder(name.substr(0, name.find('/'))));
  return is_local ? name : "hf://" + name;
}

Model read_model(const Json& written, const std::string& where) {
  if (!written.is_string() || written.get<std::string>().empty())
    fail(ErrorKind::corrupt, "{} must be a folder, or a name on the Hub", where);
  const auto text = written.get<std::string>();
  const size_t plus = !is_url(text) && is_taken(text) ? std::string::npos : text.find('+');
  return {.written = text,
          .path = location_of(text.substr(0, plus)),
          .adapter = plus == std::string::npos ? fs::path() : location_of(text.substr(plus + 1))};
}

// Computes each tensor's settings from the file's parameters. The recipe keeps the Resolver as
// `MergeScript::mixing_of`, so the Resolver outlives the FileReader.
struct Resolver {
  std::string file;
  KnownMethod known;
  std::vector<Model> models;
  std::vector<Settings> levels;  // In order of precedence: the slice's, then the top level's.

  [[nodiscard]] double value_of(const std::string& parameter, const Model* model,
                                const std::string& name, double depth,
                                std::optional<double> usual) const {
    std::vector<const Settings*> all;
    if (model != nullptr) all.push_back(&model->settings);
    for (const Settings& level : levels) all.push_back(&level);
    for (const Settings* settings : all) {
      const auto setting = settings->find(parameter);
      if (setting == settings->end()) continue;
      if (const std::optional<double> value = setting->second.value_for(name, depth)) return *value;
    }
    if (usual) return *usual;
    fail(ErrorKind::corrupt,
         "{} gives no {} for the tensor {}{}. After a list of filters, add a value with no filter",
         quote(file), parameter, quote(name),
         model != nullptr ? " of " + quote(model->written) : "");
  }

  Mixing operator()(const std::string& name, double depth) const {
    const auto shared = [&](const char* parameter, std::optional<double> usual) {
      return value_of(parameter, nullptr, name, depth, usual);
    };
    Mixing mixing{.scale = shared("lambda", 1),
                  .normalize = shared("normalize", known.normalizes) != 0,
                  .rescale = shared("rescale", drops_at_random(known.method)) != 0,
                  .by_row = shared("filter_wise", 0) != 0};
    if (known.method == Method::slerp) {
      mixing.weights = {1 - shared("t", std::nullopt), shared("t", std::nullopt)};
      return mixing;
    }
    for (const Model& model : models) {
      mixing.weights.push_back(
          known.reads("weight") ? value_of("weight", &model, name, depth, std::nullopt) : 1);
      if (!is_sparse(known.method)) continue;
      const double density =
          mixing.densities.emplace_back(value_of("density", &model, name, depth, 1));
      if (density < 0 || density > 1)
        fail(ErrorKind::corrupt, "{} gives {} a density of {}, which is not from 0 to 1",
             quote(file), quote(name), density);
    }
    if (known.name == "linear" && mixing.normalize &&
        std::abs(std::reduce(mixing.weights.begin(), mixing.weights.end())) < 1e-8)
      fail(ErrorKind::corrupt,
           "the weights that {} gives {} sum to 0, so they cannot be normalized", quote(file),
           quote(name));
    return mixing;
  }
};

class FileReader {
 public:
  FileReader(const Json& root, const std::string& file) : root_(root), resolver_{.file = file} {}

  File read() && {
    check_top_level();
    read_method();
    if (root_.contains("slices")) {
      read_slice();
    } else {
      read_models(at_path(root_, "models"), "models", {"model", "parameters"});
    }
    resolver_.levels.push_back(read_settings(root_, "the file", false));
    resolve_base();
    for (const char* key : {"dtype", "out_dtype"}) {
      const Json& dtype = at_path(root_, key);
      if (!dtype.is_null())
        file_.dtype = dtype.is_string() ? dtype.get<std::string>() : to_text(dtype);
    }
    for (const Model& model : resolver_.models) {
      file_.inputs.push_back(model.path);
      file_.script->adapters.push_back(model.adapter);
    }
    file_.script->mixing_of = std::move(resolver_);
    return std::move(file_);
  }

 private:
  void check_top_level() const {
    for (const char* key : {"tokenizer", "tokenizer_source", "chat_template", "modules"}) {
      if (!root_.is_object() || !root_.contains(key)) continue;
      fail(ErrorKind::unsupported,
           "it has {}, which ckavg does not take. Without that key the output has the base's {}, "
           "and with it you need mergekit",
           key, key == std::string_view("modules") ? "layers" : "tokenizer");
    }
    check_keys(
        root_,
        {"merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype"},
        "it");
    if (root_.contains("slices") == root_.contains("models"))
      fail(ErrorKind::corrupt, "it must have either models or slices");
  }

  void read_method() {
    const std::string name = text_at(root_, "merge_method").value_or("");
    const auto* known = std::ranges::find(kMethods, name, &KnownMethod::name);
    if (known == kMethods.end()) {
      Names names;
      for (const KnownMethod& method : kMethods) names.emplace_back(method.name);
      fail(ErrorKind::unsupported, "its merge_method is {}, and ckavg has only {}", quote(name),
           join(names, ", "));
    }
    resolver_.known = *known;
    file_.method = known->method;
    file_.script = std::make_shared<MergeScript>();
    file_.script->ignores_base = is_one_of(name, {"linear", "slerp"});
  }

  Settings read_settings(const Json& owner, const std::string& where, bool is_of_model) {
    const Json& written = at_path(owner, "parameters");
    if (written.is_null()) return {};
    check_keys(
        written,
        {"weight", "density", "lambda", "normalize", "rescale", "t", "filter_wise", "int8_mask"},
        "the parameters of " + where);
    Settings settings;
    for (const auto& [name, value] : written.items()) {
      const Setting setting(value, fmt::format("{} of {}", name, where));
      if (name == "int8_mask") continue;  // This only reduces mergekit's memory use.
      if (resolver_.known.reads(name) && (!is_of_model || is_one_of(name, {"weight", "density"}))) {
        std::ranges::move(setting.filters(), std::back_inserter(file_.filters));
        settings.emplace(name, setting);
      } else {
        file_.warnings.add(Code::no_effect, "{} of {} has no effect under {}, as in mergekit", name,
                           where, resolver_.known.name);
      }
    }
    return settings;
  }

  void read_models(const Json& list, const std::string& key, const Names& keys) {
    if (!list.is_array() || list.empty())
      fail(ErrorKind::corrupt, "its {} must be a list of models", key);
    for (const Json& item : list) {
      check_keys(item, keys, "an item of " + key);
      Model model = read_model(at_path(item, "model"), "each model");
      model.settings = read_settings(item, quote(model.written), true);
      if (find_model(model) != resolver_.models.end())
        fail(ErrorKind::corrupt, "it lists {} twice", quote(model.written));
      resolver_.models.push_back(std::move(model));
    }
  }

  std::vector<Model>::iterator find_model(const Model& wanted) {
    const auto is_same = [](const fs::path& a, const fs::path& b) {
      return a == b || (!a.empty() && !b.empty() && !is_url(a) && !is_url(b) && same_file(a, b));
    };
    return std::ranges::find_if(resolver_.models, [&](const Model& model) {
      return is_same(model.path, wanted.path) && is_same(model.adapter, wanted.adapter);
    });
  }

  // Accepts only a single slice of whole models, which is equivalent to listing the models.
  void read_slice() {
    const Json& slices = root_.at("slices");
    const auto refuse = [] {
      fail(ErrorKind::unsupported,
           "its slices would stack or cut layers, which ckavg does not do. It takes only one "
           "slice, whose sources all "
           "have a layer_range of all their layers");
    };
    if (!slices.is_array() || slices.size() != 1) refuse();
    check_keys(slices.front(), {"sources", "parameters"}, "its slice");
    const Json& sources = at_path(slices.front(), "sources");
    read_models(sources, "sources", {"model", "layer_range", "parameters"});
    file_.layers = integer_at(sources.front(), "layer_range/-1");
    for (const Json& source : sources) {
      if (!file_.layers || at_path(source, "layer_range") != Json::array({0, *file_.layers}))
        refuse();
    }
    resolver_.levels.push_back(read_settings(slices.front(), "the slice", false));
  }

  // Separates the base from the inputs. For linear and slerp the base is also the first input. For
  // the other methods the base is not an input.
  void resolve_base() {
    std::vector<Model>& models = resolver_.models;
    const std::string_view method = resolver_.known.name;
    const bool has_base = !at_path(root_, "base_model").is_null();
    if (!has_base && method != "linear") fail(ErrorKind::corrupt, "{} needs a base_model", method);
    Model base = has_base ? read_model(root_.at("base_model"), "base_model") : models.front();
    if (const auto listed = find_model(base); listed != models.end()) {
      base = std::move(*listed);
      models.erase(listed);
    }
    file_.base = base.path;
    if (file_.script->ignores_base) {
      models.insert(models.begin(), std::move(base));
    } else {
      file_.script->bases_adapter = base.adapter;
      if (!base.settings.empty())
        file_.warnings.add(Code::no_effect,
                           "the parameters of the base {} have no effect, as in mergekit",
                           quote(base.written));
    }
    const size_t least = is_one_of(method, {"slerp", "model_stock"}) ? 2 : 1;
    if (models.size() < least || (method == "slerp" && models.size() > 2)) {
      fail(ErrorKind::corrupt, "{} takes {}, and it has {}", method,
           method == "slerp"
               ? "two models with the base"
               : fmt::format("at least {} besides the base", count_of(least, "model")),
           models.size());
    }
  }

  const Json& root_;
  Resolver resolver_;
  File file_;
};

}  // namespace

File read_file(const fs::path& path) {
  const std::string text = read_small_file(path, limits::kYamlBytes);
  File file = in_file(path.native(),
                      [&] { return FileReader(parse_yaml(text, Aliases::all), path).read(); });
  file.script->digest = digest_of(text);
  return file;
}

}  // namespace ckavg::mergekit
