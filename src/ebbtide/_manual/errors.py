"""The error of a replay that cannot give the plain gradient."""

# It is torch's own class, so that one handler also catches what torch's checkpoint raises.
from torch.utils.checkpoint import CheckpointError

__all__ = ["CheckpointError"]
