// The part of NCCL that torch.cuda.nccl and torch.cuda.comm call: collectives among the devices of
// one process, where one thread makes every rank's call within a group.
#include <nccl.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <numeric>

#include "simulator/cuda/collective.h"
#include "simulator/cuda/context.h"

struct ncclComm {
  int device;
  size_t rank;
  size_t rank_count;
};

namespace ebbtide::sim {
namespace {

struct Arithmetic {
  size_t item_size;
  // Null for an operation that is not emulated.
  Combine combine;
};

template <typename Number, auto kOperation>
void fold(Span total, const std::byte* operand) {
  auto* totals = reinterpret_cast<Number*>(total.bytes());
  std::transform(totals, totals + total.size / sizeof(Number),
                 reinterpret_cast<const Number*>(operand), totals, kOperation);
}

template <typename Number>
Arithmetic arithmetic_in(ncclRedOp_t operation) {
  constexpr size_t kSize = sizeof(Number);
  if (operation == ncclSum) return {kSize, &fold<Number, std::plus<Number>{}>};
  if (operation == ncclProd) return {kSize, &fold<Number, std::multiplies<Number>{}>};
  if (operation == ncclMax) return {kSize, &fold<Number, std::ranges::max>};
  if (operation == ncclMin) return {kSize, &fold<Number, std::ranges::min>};
  return {kSize, nullptr};
}

Arithmetic arithmetic_of(ncclDataType_t type, ncclRedOp_t operation) {
  if (type == ncclInt8) return arithmetic_in<int8_t>(operation);
  if (type == ncclUint8) return arithmetic_in<uint8_t>(operation);
  if (type == ncclInt32) return arithmetic_in<int32_t>(operation);
  if (type == ncclInt64) return arithmetic_in<int64_t>(operation);
  if (type == ncclFloat16) return arithmetic_in<c10::Half>(operation);
  if (type == ncclBfloat16) return arithmetic_in<c10::BFloat16>(operation);
  if (type == ncclFloat32) return arithmetic_in<float>(operation);
  if (type == ncclFloat64) return arithmetic_in<double>(operation);
  return {0, nullptr};
}

// This thread's open group, which holds the calls of one collective.
struct Group {
  int depth = 0;
  size_t rank_count = 0;
  std::string_view name;
  Combine combine = nullptr;
  std::map<size_t, Collective::Rank> ranks;
};

thread_local Group open_group;

std::vector<size_t> all_ranks(ncclComm_t comm) {
  std::vector<size_t> ranks(comm->rank_count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Enters one rank's part of the collective.
ncclResult_t enter(std::string_view name, Combine combine, ncclComm_t comm, cudaStream_t stream,
                   Span input, std::vector<Collective::Piece> result) {
  if (combine == nullptr) return ncclInvalidArgument;
  if (stream != nullptr && device_of(stream) != comm->device) return ncclInvalidArgument;
  if (open_group.depth == 0 || open_group.ranks.contains(comm->rank)) return ncclInvalidUsage;
  std::erase_if(result, [](const Collective::Piece& piece) { return piece.target.size == 0; });
  const StreamId id = stream == nullptr ? static_cast<StreamId>(comm->device) : id_of(stream);
  open_group.ranks.emplace(comm->rank, Collective::Rank{id, input, std::move(result)});
  open_group.rank_count = comm->rank_count;
  open_group.name = name;
  open_group.combine = combine;
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  const int before = current_device();
  for (int rank = 0; rank < count; ++rank) {
    const int device = devices == nullptr ? rank : devices[rank];
    if (cudaSetDevice(device) != cudaSuccess) return ncclUnhandledCudaError;
    comms[rank] = new ncclComm{device, static_cast<size_t>(rank), static_cast<size_t>(count)};
  }
  cudaSetDevice(before);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

// As in NCCL, nothing is queued before this. So each address must stay valid until then.
ncclResult_t ncclGroupEnd() {
  if (open_group.depth == 0) return ncclInvalidUsage;
  if (--open_group.depth > 0) return ncclSuccess;
  const Group group = std::exchange(open_group, {});
  Collective collective{group.name, group.combine, {}};
  for (const auto& [index, rank] : group.ranks) collective.ranks.push_back(rank);
  const auto locked = machine().lock();
  if (group.ranks.size() == group.rank_count) {
    launch_collective(*locked, collective);
  } else {
    // torch ends a group in a destructor, where an error would abort the process.
    locked->checker().report({group.name, std::nullopt, locked->timeline().host_clock()}, "moves",
                             {}, "since not every rank has called it");
  }
  return ncclSuccess;
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  const auto [item_size, combine] = arithmetic_of(type, ncclSum);
  const Span span{buffer, count * item_size};
  const auto sender = static_cast<size_t>(root);
  if (sender >= comm->rank_count) return ncclInvalidArgument;
  if (comm->rank == sender) return enter("ncclBcast", combine, comm, stream, span, {});
  return enter("ncclBcast", combine, comm, stream, {}, {{span, {sender}}});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t stream) {
  const auto [item_size, combine] = arithmetic_of(type, operation);
  const size_t size = count * item_size;
  const Span target = comm->rank == static_cast<size_t>(root) ? Span{output, size} : Span{};
  return enter("ncclReduce", combine, comm, stream, {input, size}, {{target, all_ranks(comm)}});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const auto [item_size, combine] = arithmetic_of(type, operation);
  const size_t size = count * item_size;
  return enter("ncclAllReduce", combine, comm, stream, {input, size},
               {{{output, size}, all_ranks(comm)}});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const auto [item_size, combine] = arithmetic_of(type, operation);
  const size_t size = count * item_size;
  return enter("ncclReduceScatter", combine, comm, stream, {input, size * comm->rank_count},
               {{{output, size}, all_ranks(comm), size * comm->rank}});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto [item_size, combine] = arithmetic_of(type, ncclSum);
  const size_t size = count * item_size;
  const Span whole{output, size * comm->rank_count};
  std::vector<Collective::Piece> pieces;
  for (const size_t sender : all_ranks(comm)) {
    pieces.push_back({whole.part(sender * size, size), {sender}});
  }
  return enter("ncclAllGather", combine, comm, stream, {input, size}, std::move(pieces));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim
