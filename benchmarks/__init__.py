"""Memory and step time of ebbtide beside stock PyTorch. Run `python -m benchmarks --help`.

A *workload* is a model and its batches, and a *case* is a way to train it. `measure` turns each
pair into *runs*, one fresh `worker` process each, and `report` prints them. Only the workers import
torch, so the process that directs them stays small and idle.
"""
