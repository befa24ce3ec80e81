"""``ebbtide report``: turn a trace into a page or a timeline."""

import argparse
import os
from pathlib import Path

from ebbtide._base.files import replace_file
from ebbtide._base.stderr import say
from ebbtide.cli._arguments import output_file


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ebbtide report",
        description="Show where a step's memory and time went, in one HTML file that needs no "
        "network.",
    )
    parser.add_argument("trace", help="a file from `ebbtide run --trace` or Session.save_trace")
    parser.add_argument(
        "-o",
        "--output",
        type=output_file,
        metavar="FILE",
        help="default: the trace's name, ending in .html or .perfetto.json",
    )
    parser.add_argument(
        "--perfetto", action="store_true", help="write a timeline for Perfetto in place of the page"
    )
    options = parser.parse_args(arguments)
    suffix = ".perfetto.json" if options.perfetto else ".html"
    output = options.output or Path(os.path.splitext(options.trace)[0] + suffix)
    if os.path.realpath(output) == os.path.realpath(options.trace):
        parser.error("the output would replace the trace. Name another file with -o")

    from ebbtide._report import render_page, render_timeline
    from ebbtide._trace.file import load_trace, without_collection

    render = render_timeline if options.perfetto else render_page
    with without_collection():
        replace_file(output, render(load_trace(options.trace)))
    say(f"wrote {output}")
    return 0
