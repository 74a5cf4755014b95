// torch.distributed.checkpoint: a pickle called .metadata says which chunk of which tensor is where
// in the ranks' data files. In the fixture, two ranks cut "w" between its columns.

#include "formats/dcp/metadata_file.h"
#include "formats/open.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kDistributedSamples = {
    {.fixture = "distributed",
     .format = "distributed",
     .key = "model",
     .moment = "optimizer.m",
     .required = {
         {"__0_0.distcp", ErrorKind::io}, {"__1_0.distcp", ErrorKind::io}, {".metadata"}}}};
INSTANTIATE_TEST_SUITE_P(Distributed, EveryFormat, testing::ValuesIn(kDistributedSamples),
                         sample_name);

class DistributedFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/distributed", "run"); }

  // Each blob that the metadata lists for an item: its file, its origin and its extent.
  static Names chunks_of(const std::string& folder, std::string_view item) {
    const dcp::Index index = dcp::read_index(read(folder + "/.metadata"));
    Names chunks;
    for (const dcp::Blob& blob : index.blobs) {
      if (index.items[blob.item].name != item) continue;
      const auto [origin, extent] = index.box_of(blob);
      chunks.push_back(index.files[blob.file] + ' ' + to_string(origin) + ' ' + to_string(extent));
    }
    return chunks;
  }

  // The bytes of an item's first blob, which are a file as torch.save writes it.
  static std::string blob_of(const std::string& folder, std::string_view item) {
    const dcp::Index index = dcp::read_index(read(folder + "/.metadata"));
    for (const dcp::Blob& blob : index.blobs) {
      if (index.items[blob.item].name != item) continue;
      return read(folder + '/' + index.files[blob.file]).substr(blob.offset, blob.size);
    }
    throw std::runtime_error(folder + " has no blob of " + std::string(item));
  }
};

TEST_F(DistributedFormat, AnOutputHasTheDonorsChunks) {
  const Names chunks = {"__0_0.distcp [0, 0] [3, 3]", "__1_0.distcp [0, 3] [3, 2]"};
  EXPECT_EQ(chunks_of("run/1", "model.w"), chunks);
  average({"run/1", "run/2"}, "average", {.dtype = "bfloat16"});
  EXPECT_EQ(chunks_of("average", "model.w"), chunks);
  EXPECT_EQ(files_in("average"),
            (Names{".metadata", "__0_0.distcp", "__1_0.distcp", "ckavg.json"}));

  write("chunk.pt", blob_of("average", "model.w"));
  EXPECT_EQ(tensor_in("chunk.pt", ""),
            (Array{DType::bfloat16, {3, 3}, {1.5, 3, 4.5, 9, 10.5, 12, 16.5, 18, 19.5}}));
}

TEST_F(DistributedFormat, DropsTheOptimizerAndKeepsAValueThatIsNoTensor) {
  average({"run/1", "run/2"}, "average", {.drop_optimizer = true});
  EXPECT_EQ(chunks_of("average", "optimizer.m"), Names());
  EXPECT_EQ(weights_in("average", {"model"}), model_at(1.5));
  EXPECT_EQ(blob_of("average", "step"), blob_of("run/1", "step"));
  EXPECT_NE(blob_of("average", "step"), blob_of("run/2", "step"));
}

TEST_F(DistributedFormat, AveragesInputsThatAreCutDifferently) {
  load("safetensors_ranks");  // Its ranks cut "w" between the rows.
  load("torch_zip");
  average({"run/1", "torch_zip/2.pt"}, "with_whole");
  EXPECT_EQ(weights_in("with_whole", {"model"}), model_at(1.5));
  average({"run/1", "safetensors_ranks/2"}, "with_rows");
  EXPECT_EQ(weights_in("with_rows", {"model"}), model_at(1.5));
}

TEST_F(DistributedFormat, OpeningLazilyLeavesTheDataFilesUntilTheyAreRead) {
  const std::string data = read("run/2/__1_0.distcp");
  erase("run/2/__1_0.distcp");
  const CheckpointPtr lazy = open_checkpoint(location_of("run/2"), Scope::whole, Opening::lazy);
  write("run/2/__1_0.distcp", data);
  EXPECT_EQ(tensors_in(*lazy)["model.w"], matrix_at(2));
}

TEST_F(DistributedFormat, RefusesAChunkThatIsNotWhatTheMetadataSays) {
  replace("run/2/.metadata", "float32", "float16");
  EXPECT_TRUE(open_fails("run/2", ErrorKind::corrupt, {"run/2/__", "float16", "float32"}));
}

TEST_F(DistributedFormat, RefusesMetadataForEachRank) {
  copy("run/2/.metadata", "run/2/__0.metadata");
  erase("run/2/.metadata");
  EXPECT_TRUE(open_fails("run/2", ErrorKind::unsupported, {"run/2", "use_collectives"}));
}

}  // namespace
}  // namespace ckavg::format_tests
