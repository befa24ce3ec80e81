#pragma once

#include <cstddef>
#include <cstdint>

// How long a kernel occupies the device, its fixed latency included. The host's cost of launching
// it is not. docs/emulator.md gives the method, the assumptions and the errors.
namespace ebbtide::sim {

enum class Card : uint8_t {
  kH100,
  kPcie4,  // A 24 GB card on PCIe 4, timed as an L40S.
};

struct AttentionShape {
  double batch = 1;
  double heads = 1;
  double kv_heads = 1;
  double query_length = 1;
  double key_length = 1;
  double head_size = 64;
  size_t item_size = 2;
  bool causal = false;
  bool backward = false;
};

// `batch` products of an m x k and a k x n matrix. An `item_size` of 4 is TF32 with `tensor_cores`,
// and plain float32 without.
double product_seconds(Card card, double batch, double m, double n, double k, size_t item_size,
                       bool tensor_cores);

// A fused attention kernel, which never stores its scores.
double attention_seconds(Card card, const AttentionShape& shape);

// A kernel bound by memory traffic. `bytes` counts those read and those written.
double memory_seconds(Card card, double bytes);

}  // namespace ebbtide::sim
