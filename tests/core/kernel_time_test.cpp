#include "simulator/core/kernel_time.h"

#include <gtest/gtest.h>

namespace ebbtide::sim {
namespace {

struct PublishedCard {
  const char* name;
  Card card;
  double flops;  // Dense, 16-bit.
  double float32_flops;
  double bandwidth;
};

class KernelTime : public testing::TestWithParam<PublishedCard> {
 protected:
  static double product(double m, double n, double k, size_t item_size = 2, bool cores = true) {
    return product_seconds(GetParam().card, 1, m, n, k, item_size, cores);
  }
  static double attention(const AttentionShape& shape) {
    return attention_seconds(GetParam().card, shape);
  }
  static void expect_near_peak(double speed, double peak) {
    EXPECT_LT(speed, peak);
    EXPECT_GT(speed, peak / 2);
  }
};

constexpr AttentionShape kLongAttention{.batch = 4,
                                        .heads = 32,
                                        .kv_heads = 8,
                                        .query_length = 8192,
                                        .key_length = 8192,
                                        .head_size = 128,
                                        .causal = true};

TEST_P(KernelTime, LargeKernelsApproachThePublishedPeaks) {
  const double tokens = 8192;
  const double words = 151936;
  const double width = 4096;
  const double flops = 2 * tokens * words * width;
  expect_near_peak(flops / product(tokens, words, width), GetParam().flops);
  expect_near_peak(flops / product(tokens, width, words), GetParam().flops);
  expect_near_peak(flops / product(words, width, tokens), GetParam().flops);
  expect_near_peak(flops / product(tokens, words, width, 4), GetParam().flops / 2);
  expect_near_peak(flops / product(tokens, words, width, 4, false), GetParam().float32_flops);
  expect_near_peak(2.0 * 4 * 32 * 8192 * 8192 * 128 / attention(kLongAttention), GetParam().flops);
  expect_near_peak(1e9 / memory_seconds(GetParam().card, 1e9), GetParam().bandwidth);
}

TEST_P(KernelTime, AThinProductIsBoundByItsTraffic) {
  const double streaming = memory_seconds(GetParam().card, 2.0 * 65536 * 4096);
  EXPECT_NEAR(product(65536, 16, 4096) / streaming, 1, 0.1);
}

TEST_P(KernelTime, TinyAndEmptyKernelsTakeMicroseconds) {
  for (const double seconds :
       {product(1, 1, 1), product(0, 8, 0), memory_seconds(GetParam().card, 0), attention({}),
        attention({.query_length = 0, .key_length = 0})}) {
    EXPECT_GT(seconds, 1e-6);
    EXPECT_LT(seconds, 20e-6);
  }
}

TEST_P(KernelTime, MoreWorkNeverTakesLess) {
  for (int size = 1; size < (1 << 18); size += 1 + size / 8) {
    const int more = size + 1 + size / 8;
    EXPECT_LE(product(size, 1024, 1024), product(more, 1024, 1024));
    EXPECT_LE(product(1024, 1024, size), product(1024, 1024, more));
  }
}

TEST_P(KernelTime, ABatchPaysOneLatency) {
  const double batched = product_seconds(GetParam().card, 256, 128, 128, 64, 2, true);
  EXPECT_GT(batched, product(128, 128, 64));
  EXPECT_LT(batched, 256 * product(128, 128, 64) / 10);
}

TEST_P(KernelTime, AttentionCostsMoreUnmaskedBackwardAndInFloat32) {
  AttentionShape unmasked = kLongAttention;
  unmasked.causal = false;
  AttentionShape backward = kLongAttention;
  backward.backward = true;
  AttentionShape wide = kLongAttention;
  wide.item_size = 4;
  const double plain = attention(kLongAttention);
  EXPECT_NEAR(attention(unmasked) / plain, 2, 0.15);
  EXPECT_NEAR(attention(backward) / plain, 2.5, 0.15);
  EXPECT_GT(attention(wide) / plain, 3);
}

INSTANTIATE_TEST_SUITE_P(Cards, KernelTime,
                         testing::Values(PublishedCard{"H100", Card::kH100, 989e12, 67e12, 3.35e12},
                                         PublishedCard{"L40S", Card::kPcie4, 362e12, 91.6e12,
                                                       864e9}),
                         [](const auto& card) { return card.param.name; });

}  // namespace
}  // namespace ebbtide::sim
