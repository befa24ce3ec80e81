"""What a policy may say, and reading what it did say."""

import enum
import reprlib

import torch.utils.checkpoint


class CheckpointPolicy(enum.Enum):
    """What becomes of a tensor between the forward and the backward pass.

    In a session, ``MUST_*`` binds the planner and ``PREFER_*`` advises it.
    """

    __module__ = "ebbtide"

    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3
    MUST_SWAP = 4
    # torch's names for it.
    MUST_CPU_OFFLOAD = PREFER_CPU_OFFLOAD = MUST_SWAP


RECOMPUTING = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def for_operator(answer: object, op: object) -> CheckpointPolicy:
    if isinstance(answer, bool):  # As torch reads it.
        return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
    if (policy := _read(answer)) is None:
        raise ValueError(
            f"ebbtide: policy_fn returned {reprlib.repr(answer)} for {op}. Return a "
            f"CheckpointPolicy for every operator: "
            f"{', '.join(each.name for each in CheckpointPolicy)}."
        )
    return policy


def for_tensor(answer: object) -> CheckpointPolicy:
    if (policy := _read(answer)) is None or policy in RECOMPUTING:
        raise ValueError(
            f"ebbtide: policy_fn returned {policy or reprlib.repr(answer)} for a saved tensor. "
            "Return CheckpointPolicy.MUST_SWAP or MUST_SAVE. To recompute, use checkpoint()."
        )
    return policy


def check_policy_fn(policy_fn: object) -> None:
    if policy_fn is not None and not callable(policy_fn):
        raise TypeError(
            f"ebbtide: policy_fn is a function that returns a CheckpointPolicy, not a "
            f"{type(policy_fn).__name__}."
        )


def _read(answer: object) -> CheckpointPolicy | None:
    if isinstance(answer, torch.utils.checkpoint.CheckpointPolicy):
        return CheckpointPolicy[answer.name]
    return answer if isinstance(answer, CheckpointPolicy) else None
