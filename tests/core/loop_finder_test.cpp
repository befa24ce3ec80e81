#include "trace/loop_finder.h"

#include <gtest/gtest.h>

namespace ebbtide {
namespace {

constexpr int kMask = 1000;

class LoopFinderTest : public testing::Test {
 protected:
  // Each layer reads its own weight, and a mask that all share. Returns the number of cuts.
  int pass(int first_weight, int layers, bool in_training = false) {
    int cuts = 0;
    for (int weight = first_weight; weight < first_weight + layers; ++weight) {
      for (const int storage : {weight, kMask}) {
        const LoopFinder::Call call{++time_, storage == kMask ? 1U : 2U, in_training};
        cuts += finder_.add(call, {.id = static_cast<StorageId>(storage)}, false) ? 1 : 0;
      }
    }
    return cuts;
  }

 private:
  LoopFinder finder_;
  std::int64_t time_ = 0;
};

TEST_F(LoopFinderTest, CutsEachPassAfterTheFirstOnce) {
  EXPECT_EQ(pass(1, 20), 0);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(pass(1, 20), 1);
}

TEST_F(LoopFinderTest, WaitsForAFourthPassInTraining) {
  for (int i = 0; i < 3; ++i) EXPECT_EQ(pass(1, 20, true), 0);
  EXPECT_EQ(pass(1, 20, true), 1);
}

// As a diffusion pipeline's text encoder, and then its sampler, for each prompt.
TEST_F(LoopFinderTest, CutsAnInnerLoopInEachRoundOfAnOuterOne) {
  for (int prompt = 0; prompt < 3; ++prompt) {
    pass(100, 12);
    pass(1, 20);
    pass(1, 20);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(pass(1, 20), 1);
  }
}

}  // namespace
}  // namespace ebbtide
