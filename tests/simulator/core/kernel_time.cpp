#include "simulator/core/kernel_time.h"

#include <algorithm>
#include <cmath>

namespace ebbtide::sim {
namespace {

// scripts/fit_kernel_times.py fits these structs, which it passes as arrays of doubles.
struct TrafficFit {
  double bandwidth;    // Bytes a second, from the device's memory.
  double cache_bytes;  // A kernel that touches this much finds half of it in the L2 cache.
};

struct ProductFit {
  double latency;         // Seconds.
  double flops;           // A second, on 16-bit tensor cores.
  double epilogue_depth;  // Starting and storing a tile costs as much as this much more of k.
  double serial;          // Seconds for each square root of k, which is split over idle units.
  double overlap;         // See `slowest_of`.
  TrafficFit traffic;
};

struct AttentionFit {
  double latency;
  double flops;
  double softmax_width;  // A score's softmax costs as much as this much more of the head's size.
  double epilogue_keys;  // Starting and storing a tile costs as much as this many more keys.
  double serial;         // Seconds for each element of the keys, which one tile visits in turn.
  double overlap;
  TrafficFit traffic;
};

struct CardFit {
  ProductFit product;
  AttentionFit attention;
  double float32_share;  // The published float32 peak over the dense 16-bit one. Not fitted.
};

// Fitted on measurements by NVIDIA's ai-dynamo/aiconfigurator project (Apache-2.0).
constexpr CardFit kH100Fit{
    .product = {2.237e-06, 8.532e+14, 137.8, 6.099e-08, 2.244, {2.876e+12, 3.939e+04}},
    .attention = {1.341e-05, 1.149e+15, 82.99, 32.53, 3.417e-11, 1.126, {1.207e+12, 1.34e+07}},
    .float32_share = 67.0 / 989,
};
constexpr CardFit kL40sFit{
    .product = {2.023e-06, 2.317e+14, 43.33, 4.711e-08, 2.244, {6.829e+11, 1.811e+07}},
    .attention = {7.534e-06, 2.574e+14, 37.31, 117.8, 8.176e-11, 1.157, {7.152e+11, 9.97e+07}},
    .float32_share = 91.6 / 362,
};

constexpr double kTileRows = 64;
constexpr double kCacheSpeedup = 3;
constexpr double kCacheFalloff = 4;

// Assumed, since only 16-bit products and forward attention were measured.
constexpr double kTf32Share = 0.5;
constexpr double kFloat32AttentionShare = kTf32Share / 3;  // Three TF32 products for each one.
constexpr double kBackwardArithmetic = 2.5;                // Five products in place of two.
constexpr double kBackwardTraffic = 2;                     // Each tensor and its gradient.

const CardFit& fit_of(Card card) { return card == Card::kH100 ? kH100Fit : kL40sFit; }

double in_whole_tiles(double rows) { return std::ceil(rows / kTileRows) * kTileRows; }

double traffic_seconds(const TrafficFit& fit, double bytes) {
  const double hits = 1 / (1 + std::pow(bytes / fit.cache_bytes, kCacheFalloff));
  return bytes * (1 - hits + hits / kCacheSpeedup) / fit.bandwidth;
}

// A smooth maximum. The three limits add up at an `overlap` of 1, and hide each other as it grows.
double slowest_of(double arithmetic, double traffic, double serial, double overlap) {
  return std::pow(
      std::pow(arithmetic, overlap) + std::pow(traffic, overlap) + std::pow(serial, overlap),
      1 / overlap);
}

// `share` is the part of the 16-bit arithmetic speed that the type gets.
double fitted_product_seconds(const ProductFit& fit, double batch, double m, double n, double k,
                              size_t item_size, double share) {
  const double flops =
      2 * batch * in_whole_tiles(m) * in_whole_tiles(n) * (k / share + fit.epilogue_depth);
  const double bytes = batch * (m * k + k * n + m * n) * static_cast<double>(item_size);
  return fit.latency + slowest_of(flops / fit.flops, traffic_seconds(fit.traffic, bytes),
                                  fit.serial * std::sqrt(k), fit.overlap);
}

double fitted_attention_seconds(const AttentionFit& fit, const AttentionShape& shape) {
  // A causal mask hides a triangle of the scores.
  const double keys =
      shape.key_length - (shape.causal ? std::min(shape.query_length, shape.key_length) / 2 : 0);
  const double share = shape.item_size > 2 ? kFloat32AttentionShare : 1;
  const double width =
      (shape.head_size / share + fit.softmax_width) * (shape.backward ? kBackwardArithmetic : 1);
  const double flops = 4 * shape.batch * shape.heads * in_whole_tiles(shape.query_length) *
                       (keys + fit.epilogue_keys) * width;
  // Queries and results, keys and values.
  const double rows = 2 * (shape.heads * shape.query_length + shape.kv_heads * shape.key_length);
  const double bytes = shape.batch * rows * shape.head_size * static_cast<double>(shape.item_size) *
                       (shape.backward ? kBackwardTraffic : 1);
  return fit.latency + slowest_of(flops / fit.flops, traffic_seconds(fit.traffic, bytes),
                                  fit.serial * shape.key_length * width, fit.overlap);
}

}  // namespace

double product_seconds(Card card, double batch, double m, double n, double k, size_t item_size,
                       bool tensor_cores) {
  const CardFit& fit = fit_of(card);
  const double tensor_core_share = item_size > 2 ? kTf32Share : 1;
  return fitted_product_seconds(fit.product, batch, m, n, k, item_size,
                                tensor_cores ? tensor_core_share : fit.float32_share);
}

double attention_seconds(Card card, const AttentionShape& shape) {
  return fitted_attention_seconds(fit_of(card).attention, shape);
}

// Products of a few rows only stream their weights, which is what fixes these two constants.
double memory_seconds(Card card, double bytes) {
  const ProductFit& fit = fit_of(card).product;
  return fit.latency + bytes / fit.traffic.bandwidth;
}

}  // namespace ebbtide::sim
