"""Finding and replacing torch's functions.

A function that this torch lacks is an error. If it was renamed and we skipped it, the program
could reach a tensor's memory without the engine's knowledge, and read wrong values.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ebbtide import __version__
from ebbtide._base.errors import AdapterError

NEWEST_TESTED = "2.16"


class MissingNameError(AdapterError):
    """This torch lacks a function that ebbtide must patch or call."""


def find(owner: object, name: str) -> Any:
    """Return the attribute of a module or a class, or raise ``MissingNameError``."""
    if not hasattr(owner, name):
        raise MissingNameError(
            f"torch {torch.__version__} has no {getattr(owner, '__name__', owner)}.{name}, which "
            f"ebbtide {__version__} needs to keep tensors correct. Upgrade ebbtide, or install a "
            f"torch that it was tested with: `pip install 'torch=={NEWEST_TESTED}.*'`."
        )
    return getattr(owner, name)


def find_recent(owner: object, name: str) -> Any:
    """For a name that older releases do not have: there, return ``None``."""
    return getattr(owner, name, None) if torch.__version__ < NEWEST_TESTED else find(owner, name)


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that must exist already, for the rest of the process."""
    find(owner, name)
    setattr(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Turn each call of a function, method or property into ``wrapper(original, *arguments)``.

    The arguments include a method's ``self`` or ``cls``.
    """
    original = find(owner, name)
    declared = inspect.getattr_static(owner, name)
    declare: Callable[[Any], object] | None = None
    if isinstance(declared, property):
        original, declare = declared.fget, property
    elif isinstance(declared, classmethod):
        original, declare = declared.__func__, classmethod
    elif isinstance(declared, staticmethod) or name == "__new__":
        declare = staticmethod

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, declare(wrapped) if declare else wrapped)


def once(install: Callable[[], None]) -> Callable[[], None]:
    """Install patches at the first call. If a name is missing, every call raises that error.

    Trying again would apply the patches before that name a second time.
    """

    @functools.cache
    def failure() -> MissingNameError | None:
        try:
            install()
        except MissingNameError as error:
            return error
        return None

    @functools.wraps(install)
    def ensure_installed() -> None:
        if error := failure():
            raise MissingNameError(*error.args)

    return ensure_installed
