"""The accelerator's side of the runner, and the other measurements of `make gpu-check`.

Times come from device events, so the same code reads the real clock and the emulated one.
"""
