"""Reading a setting from the environment."""

import os


def variable(name: str) -> str:
    """Empty if it is not set. Docker's ``--env-file`` keeps the quotes that a shell takes off."""
    text = os.environ.get(name, "").strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ('""', "''") else text
