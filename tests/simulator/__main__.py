"""Runs a command, and whatever it starts, on the emulated CUDA."""

import argparse
import os

from simulator import PROFILES, SCHEDULES, environment

parser = argparse.ArgumentParser(prog="python -m simulator", description=__doc__)
parser.add_argument("--devices", type=int, choices=range(1, 9), default=1)
parser.add_argument("--profile", choices=PROFILES, default="h100")
parser.add_argument("--capacity", type=int, metavar="BYTES", help="in place of the card's own")
parser.add_argument("--link-bandwidth", type=float, metavar="BYTES", help="a second, each way")
parser.add_argument("--schedule", choices=SCHEDULES, default="timed")
parser.add_argument("--seed", type=int, default=0, help="of the random schedule")
parser.add_argument("--hollow", action="store_true", help="large tensors hold tags, not values")
parser.add_argument("--host-time", action="store_true", help="the host's work moves the clock")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
settings = vars(parser.parse_args())
settings = {name: value for name, value in settings.items() if value is not None}
command = [settings.pop("program"), *settings.pop("arguments")]
os.execvpe(command[0], command, {**os.environ, **environment(**settings)})
