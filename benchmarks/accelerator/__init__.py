"""Fine-tuning jobs on an accelerator or on the emulator, and what `make gpu-check` measures.

Times come from device events, so the same code reads the real clock and the emulated one.
"""
