"""What people compute from a language model's logits, as they write it, and a head to train."""

import torch
from torch.nn import functional as F

IGNORED = -100


def _flat(logits, labels):
    return logits.flatten(0, 1), labels.flatten()


def cross_entropy(logits, labels, teacher):
    return F.cross_entropy(*_flat(logits.float(), labels))


def shifted(logits, labels, teacher):
    return F.cross_entropy(*_flat(logits[:, :-1].contiguous().float(), labels[:, 1:]))


def smoothed(logits, labels, teacher):
    return F.cross_entropy(*_flat(logits.float(), labels), label_smoothing=0.1, reduction="sum")


def soft_capped(logits, labels, teacher):
    return cross_entropy(torch.tanh(logits / 30) * 30, labels, teacher)


def weighted_by_token(logits, labels, teacher):
    weights = torch.linspace(0.5, 2, logits.size(-1), device=logits.device)
    return F.cross_entropy(*_flat(logits.float(), labels), weights, reduction="none").mean()


def _preference(scores):
    chosen, rejected = scores.sum(-1).chunk(2)
    return -F.logsigmoid(0.01 * (chosen - rejected)).mean()


def preference(logits, labels, teacher):
    logits, picks = logits[:, :-1].float(), labels[:, 1:, None].clamp(min=0)
    return _preference(logits.gather(-1, picks).squeeze(-1) - logits.logsumexp(-1))


def preference_by_sequence(logits, labels, teacher):
    """As TRL does for 16-bit logits."""
    pairs = zip(logits, labels.clamp(min=0), strict=True)
    scores = [row.log_softmax(-1).gather(-1, picks[:, None]).squeeze(-1) for row, picks in pairs]
    return _preference(torch.stack(scores).float())


def distillation(logits, labels, teacher):
    student, target = (logits.float() / 2).log_softmax(-1), (teacher().float() / 2).softmax(-1)
    return F.kl_div(student, target, reduction="none").sum(-1).mean()


def distillation_summed_at_once(logits, labels, teacher):
    student, target = (logits.float() / 2).log_softmax(-1), (teacher().float() / 2).softmax(-1)
    return F.kl_div(student, target, reduction="batchmean")


def entropy(logits, labels, teacher):
    logits = logits.float()
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def with_accuracy(logits, labels, teacher):
    loss = cross_entropy(logits, labels, teacher)
    with torch.no_grad():
        right = logits[:, :-1].contiguous().argmax(-1) == labels[:, 1:]
    return loss * (1 + right.float().mean())


LOSSES = {
    loss.__name__: loss
    for loss in (
        cross_entropy,
        shifted,
        smoothed,
        soft_capped,
        weighted_by_token,
        preference,
        preference_by_sequence,
        distillation,
        distillation_summed_at_once,
        entropy,
        with_accuracy,
    )
}


def train_head(loss, tokens, words, *, dtype=torch.float32, device="cpu", steps=2, width=32):
    """Trains an output layer on two sequences. Returns the losses and the last weights."""
    hidden = torch.nn.Parameter(torch.randn(2, tokens // 2, width).to(device, dtype))
    head = torch.nn.Parameter(torch.randn(words, width).div(4).to(device, dtype))
    optimizer = torch.optim.SGD([hidden, head], lr=0.1)
    losses = []
    for _ in range(steps):
        labels = torch.randint(words, (2, tokens // 2))
        labels[:, ::5] = IGNORED
        teacher = lambda: F.linear(hidden.detach().flip(0), head.detach())  # noqa: E731
        value = loss(F.linear(hidden, head), labels.to(device), teacher)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.detach())
    return losses, hidden.detach(), head.detach()
