"""Memory and step time of ebbtide beside stock PyTorch. Run `python -m benchmarks --help`.

Only the workers import torch. The process that directs them stays small and idle.
"""
