"""Apart from the other errors, since reading and planning a trace need not import torch."""


class PlanError(ValueError):
    """A planner's plan, or a trace, is invalid. The message gives the reason."""

    __module__ = "ebbtide"
