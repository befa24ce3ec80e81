"""``ebbtide build``: compile the adapter ahead of time."""

import argparse

from ebbtide import _adapter


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ebbtide build",
        description="Compile the adapter for the installed torch, and print its path. "
        "Later runs need no compiler. EBBTIDE_CACHE_DIR says where it is kept.",
    )
    parser.add_argument("--force", action="store_true", help="rebuild it even if it is up to date")
    options = parser.parse_args(arguments)

    path = _adapter.ensure_built(_adapter.find_target(), force=options.force)
    # A library that links may still fail to load, and now is the time to learn that.
    _adapter.load()
    print(path)
    return 0
