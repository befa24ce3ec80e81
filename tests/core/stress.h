#pragma once

#include <random>

#include "rigs.h"

namespace ebbtide {

// Seeded operators, writes, evictions and frees, with the engine's invariants checked after each.
// `also` sees one of the live tensors in every round. No step repeats, so the rig should plan in
// the background and not wait for each plan.
inline void stress(Rig& rig, const Tensor& shared, unsigned seed, Bytes largest = kMiB,
                   const std::function<void(const Tensor&)>& also = nullptr) {
  std::mt19937 random(seed);
  const auto size = [&] { return Engine::kSmallest + static_cast<Bytes>(random() % largest); };
  std::vector<Tensor> live{rig.run({}, size(), seed)};
  for (int round = 0; round < 300; ++round) {
    Tensor& input = live[random() % live.size()];
    if (also) also(input);
    if (random() % 8 == 0) rig.overwrite(input, random() % 1000);
    const Tensor other = random() % 2 == 0 ? shared : live[random() % live.size()];
    live.push_back(rig.run({input, other}, size(), random() % 1000, random() % 4 > 0));
    if (round % 25 == 24) rig.engine().end_step(rig.state());
    if (round % 40 == 39) rig.engine().push_out(round % 80 == 39);
    rig.engine().check_invariants();
    if (live.size() < 16) continue;
    std::swap(live[random() % live.size()], live.back());
    rig.free(live.back());
    live.pop_back();
  }
  for (const Tensor& tensor : live) rig.free(tensor);
}

}  // namespace ebbtide
