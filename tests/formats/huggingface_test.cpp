// A folder as save_pretrained writes it: shards, an index of the shards, a config, and side files.
// In the fixture, the first shard holds "w", and the second "b" and "count".

#include <algorithm>

#include "formats/huggingface/config_edits.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kModelFolderSamples = {
    {.fixture = "model_folder",
     .format = "model-folder",
     .has_checksums = false,
     .required = {{"model-00001-of-00002.safetensors", ErrorKind::io},
                  {"model-00002-of-00002.safetensors", ErrorKind::io}},
     .copied = {"config.json", "model.safetensors.index.json"}}};
INSTANTIATE_TEST_SUITE_P(HuggingFace, EveryFormat, testing::ValuesIn(kModelFolderSamples),
                         sample_name);

class HuggingFaceFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/model_folder", "run"); }

  testing::AssertionResult index_is_refused(std::string_view index, Words said) {
    write("run/1/model.safetensors.index.json", index);
    return open_fails("run/1", ErrorKind::corrupt, said);
  }
};

TEST_F(HuggingFaceFormat, AnOutputHasTheDonorsShardsThoughOtherInputsDiffer) {
  load_as("formats/safetensors/2.safetensors", "whole/model.safetensors");
  average({"run/1", "whole"}, "average");
  EXPECT_EQ(tensors_in("average/model-00001-of-00002.safetensors"),
            (Arrays{{"w", matrix_at(1.5)}}));
  EXPECT_EQ(tensors_in("average/model-00002-of-00002.safetensors"),
            (Arrays{{"b", vector_at(1.5)}, {"count", counter_at(1.5)}}));
}

TEST_F(HuggingFaceFormat, ACastChangesOneValueInTheConfigAndOneInTheIndex) {
  average({"run/1", "run/2"}, "average", {.dtype = "bfloat16"});
  replace("run/1/config.json", R"("dtype": "float32")", R"("dtype": "bfloat16")");
  EXPECT_EQ(read("average/config.json"), read("run/1/config.json"));
  // The model has 18 floats and an int64.
  replace("run/1/model.safetensors.index.json", R"("total_size": 80)", R"("total_size": 44)");
  EXPECT_EQ(read("average/model.safetensors.index.json"),
            read("run/1/model.safetensors.index.json"));
}

TEST_F(HuggingFaceFormat, WritesAnIndexForNewShards) {
  average({"run/1", "run/2"}, "average",
          {.format = OutputFormat::safetensors, .max_shard_size = 12});
  EXPECT_EQ(files_in("average"),
            (Names{"ckavg.json", "config.json", "model-00001-of-00003.safetensors",
                   "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors",
                   "model.safetensors.index.json"}));
  EXPECT_EQ(weights_in("average"), model_at(1.5));
}

TEST_F(HuggingFaceFormat, CopiesSideFilesButNotWeightsThatWereNotAveraged) {
  write("run/1/tokenizer/vocab.txt", "a\nb\n");
  write("run/1/tokenizer.json", "\xef\xbb\xbf{}");  // Python's json rejects the byte-order mark.
  write("run/1/optimizer.pt", "moments");
  write("run/1/model.onnx", "an export of the donor");
  write("run/1/.git/HEAD", "ref");
  write("run/2/notes.txt", "not the donor's");
  EXPECT_EQ(average({"run/1", "run/2"}, "average"), Names{"weights-left-out"});
  EXPECT_EQ(files_in("average"),
            (Names{"ckavg.json", "config.json", "model-00001-of-00002.safetensors",
                   "model-00002-of-00002.safetensors", "model.safetensors.index.json",
                   "optimizer.pt", "tokenizer.json", "tokenizer/vocab.txt"}));
  EXPECT_EQ(read("average/tokenizer/vocab.txt"), "a\nb\n");
  EXPECT_EQ(read("average/tokenizer.json"), "{}");

  average({"run/1", "run/2"}, "slim", {.drop_optimizer = true});
  EXPECT_EQ(std::ranges::count(files_in("slim"), "optimizer.pt"), 0);
}

TEST_F(HuggingFaceFormat, AveragesASideFileOfWeights) {
  load_as("formats/safetensors/1.safetensors", "run/1/projector.safetensors");
  load_as("formats/safetensors/2.safetensors", "run/2/projector.safetensors");
  average({"run/1", "run/2"}, "average");
  EXPECT_EQ(tensor_in("average/projector.safetensors", "w"), matrix_at(1.5));
  EXPECT_EQ(weights_in("average"), model_at(1.5));
}

TEST_F(HuggingFaceFormat, NamesAPipelinesTensorsAfterTheirComponents) {
  for (const std::string save : {"1", "2"}) {
    write(save + "/model_index.json", "{}");
    copy("run/" + save, save + "/unet");
  }
  average({"1", "2"}, "average");
  EXPECT_EQ(tensor_in("average", "unet.w"), matrix_at(1.5));
  EXPECT_EQ(weights_in("average/unet"), model_at(1.5));
}

// In save 1 the head is tied to the embedding. In save 2 the head is the embedding's negative.
TEST_F(HuggingFaceFormat, UntiesTheHeadInTheConfigIfTheAverageUntiesIt) {
  load_as("formats/model_folder_tied", "tied");
  average({"tied/1", "tied/1"}, "same");
  EXPECT_TRUE(are_tied("same", "embed.weight", "lm_head.weight"));
  EXPECT_EQ(read("same/config.json"), read("tied/1/config.json"));

  average({"tied/1", "tied/2"}, "average");
  EXPECT_EQ(tensor_in("average", "embed.weight"), matrix_at(1.5));
  EXPECT_EQ(tensor_in("average", "lm_head.weight"), rounded(matrix_at(-0.5), DType::float32));
  replace("tied/1/config.json", R"("tie_word_embeddings": true)",
          R"("tie_word_embeddings": false)");
  EXPECT_EQ(read("average/config.json"), read("tied/1/config.json"));
}

TEST_F(HuggingFaceFormat, WithoutAnIndexTheShardsNamesShowThatOneIsMissing) {
  erase("run/1/model.safetensors.index.json");
  EXPECT_EQ(weights_in("run/1"), model_at(1));
  erase("run/1/model-00002-of-00002.safetensors");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"run/1", "00001-of-00002"}));
}

TEST_F(HuggingFaceFormat, RefusesAMalformedIndex) {
  const std::string_view index = "run/1/model.safetensors.index.json";
  EXPECT_TRUE(index_is_refused(R"({"weight_map": {"w": "model-00)", {index}));
  EXPECT_TRUE(index_is_refused(R"({"weight_map": {}})", {index, "weight_map"}));
  EXPECT_TRUE(index_is_refused(R"({"weight_map": {"w": 1}})", {index, "weight_map"}));
  EXPECT_TRUE(index_is_refused(R"({"weight_map": {"v": "model-00001-of-00002.safetensors"}})",
                               {index, "'v'"}));
  // That file exists, but is outside the folder.
  EXPECT_TRUE(index_is_refused(R"({"weight_map": {"w": "../2/model-00001-of-00002.safetensors"}})",
                               {index, "../2/"}));
}

TEST_F(HuggingFaceFormat, RefusesATensorThatIsInTwoShards) {
  copy("run/1/model-00001-of-00002.safetensors", "run/1/model-00002-of-00002.safetensors");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::selection, {"'w'", "00001-of", "00002-of"}));
}

TEST(HuggingFaceConfig, ChangesOnlyTheDtypesOfTheModelAndItsParts) {
  EXPECT_EQ(huggingface::with_dtype(
                R"({ "torch_dtype" :"float32", "text_config": {"dtype": "bfloat16"},
                     "quantization_config": {"dtype": "float32"}, "ids": {"dtype": "int64"},
                     "inputs": {"image": {"dtype": "float32"}}, "eps": 1e-05, "x": NaN })",
                DType::float16),
            R"({ "torch_dtype" :"float16", "text_config": {"dtype": "float16"},
                     "quantization_config": {"dtype": "float32"}, "ids": {"dtype": "int64"},
                     "inputs": {"image": {"dtype": "float32"}}, "eps": 1e-05, "x": NaN })");
}

TEST(HuggingFaceConfig, StatesThatTheHeadIsUntiedWhereTheConfigIsSilent) {
  using huggingface::with_untied_head;
  EXPECT_EQ(with_untied_head("{}"), "{\n  \"tie_word_embeddings\": false}");
  EXPECT_EQ(
      with_untied_head(R"({"text_config": {"tie_word_embeddings": true}})"),
      "{\n  \"tie_word_embeddings\": false,\"text_config\": {\"tie_word_embeddings\": false}}");
}

// transformers omits a default from "text_config", and does not read the top level in its place.
TEST(HuggingFaceConfig, StatesChangesInASilentLanguageConfig) {
  const std::string silent =
      R"({"text_config": {"layers": 2}, "vision_config": {"vocab_size": 8}})";
  const auto parsed = [](std::string_view text) { return Json::parse(text); };
  EXPECT_EQ(parsed(huggingface::with_untied_head(silent)),
            parsed(R"({"tie_word_embeddings": false, "vision_config": {"vocab_size": 8},
                       "text_config": {"layers": 2, "tie_word_embeddings": false}})"));
  EXPECT_EQ(parsed(huggingface::with_vocabulary_size(silent, 8, 9)),
            parsed(R"({"text_config": {"layers": 2, "vocab_size": 9},
                       "vision_config": {"vocab_size": 8}})"));
}

TEST(HuggingFaceConfig, ChangesTheTotalSizeButNotATensorOfThatName) {
  EXPECT_EQ(huggingface::with_total_size(
                R"({"metadata": {"total_size": 8}, "weight_map": {"total_size": "a"}})", 4),
            R"({"metadata": {"total_size": 4}, "weight_map": {"total_size": "a"}})");
}

}  // namespace
}  // namespace ckavg::format_tests
