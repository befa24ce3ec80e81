"""``ebbtide cache``: show or clear the built adapters."""

import argparse

from ebbtide._adapter import AdapterError, cache
from ebbtide._base.sizes import format_size


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ebbtide cache",
        description="Show where built adapters are kept, or remove them. Running programs are not "
        "disturbed, and the next run builds its adapter again.",
    )
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    if parser.parse_args(arguments).action == "show":
        print(cache.describe())
        return 0
    try:
        size = cache.clear()
    except OSError as error:
        raise AdapterError(
            f"the cache can't be cleared: {error}. Run this as the user who built it."
        ) from error
    print(f"Removed {format_size(size)} from {cache.folder()}")
    return 0
