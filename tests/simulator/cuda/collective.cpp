#include "simulator/cuda/collective.h"

#include <cstring>
#include <memory>

namespace ebbtide::sim {
namespace {

// An input on its way. It holds a tag, or the bytes once `sent` is reached.
struct Message {
  std::vector<std::byte> bytes;
  Tag tag = 0;
  Event sent;
};
using Messages = std::vector<std::shared_ptr<Message>>;

bool moves_bytes(Machine& machine, const Collective& collective) {
  if (!machine.config().hollow) return true;
  const auto has_bytes = [&](Span span) {
    return span.size <= kLargestWithBytes && !machine.tags().any(span);
  };
  return std::ranges::all_of(collective.ranks, [&](const Collective::Rank& rank) {
    return has_bytes(rank.input) &&
           std::ranges::all_of(rank.result, has_bytes, &Collective::Piece::target);
  });
}

std::shared_ptr<Message> send_input(Machine& machine, std::string_view name,
                                    const Collective::Rank& rank, bool with_bytes) {
  const Span input = rank.input;
  if (input.size == 0) return nullptr;
  auto message = std::make_shared<Message>();
  const Speeds& speeds = machine.config().speeds;
  Kernel kernel{.name = name,
                .reads = {input},
                .seconds = static_cast<double>(input.size) / speeds.link_bandwidth};
  if (with_bytes) {
    // The poison stays if the address is wild, since the body is then not run.
    message->bytes.assign(input.size, std::byte{kPoison});
    kernel.body = [=] { std::memcpy(message->bytes.data(), input.data, input.size); };
  } else if (machine.checker().is_live(input)) {
    machine.timeline().catch_up(rank.stream);
    message->tag = machine.tags().digest(input);
  }
  machine.launch(rank.stream, std::move(kernel));
  message->sent = machine.timeline().record(rank.stream);
  return message;
}

std::function<void()> deliver_bytes(const Collective::Piece& piece, Messages messages,
                                    Combine combine) {
  return [piece, messages = std::move(messages), combine] {
    const auto bytes_of = [&](size_t index) { return &messages[index]->bytes[piece.offset]; };
    std::memcpy(piece.target.bytes(), bytes_of(0), piece.target.size);
    for (size_t index = 1; index < messages.size(); ++index) combine(piece.target, bytes_of(index));
  };
}

std::function<void()> deliver_tag(Machine& machine, const Collective::Piece& piece,
                                  const Messages& messages) {
  Tag tag = piece.offset;
  for (const auto& message : messages) tag = mix(tag, message->tag);
  if (machine.checker().block_at(piece.target.data).size <= kLargestWithBytes) {
    return [tag, target = piece.target] { spell_out(tag, target); };
  }
  machine.tags().set(piece.target, tag);
  return {};
}

}  // namespace

void launch_collective(Machine& machine, const Collective& collective) {
  const bool with_bytes = moves_bytes(machine, collective);
  Messages inputs;
  for (const Collective::Rank& rank : collective.ranks) {
    inputs.push_back(send_input(machine, collective.name, rank, with_bytes));
  }
  for (const Collective::Rank& rank : collective.ranks) {
    for (const Collective::Piece& piece : rank.result) {
      Messages messages;
      for (const size_t sender : piece.senders) {
        messages.push_back(inputs[sender]);
        machine.timeline().wait(rank.stream, inputs[sender]->sent);
      }
      machine.launch(rank.stream,
                     {.name = collective.name,
                      .writes = {piece.target},
                      .seconds = machine.config().speeds.link_latency,
                      .body = with_bytes ? deliver_bytes(piece, messages, collective.combine)
                                         : deliver_tag(machine, piece, messages)});
    }
  }
}

}  // namespace ebbtide::sim
