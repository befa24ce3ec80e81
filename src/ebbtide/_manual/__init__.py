"""The manual controls: the program says what to swap or recompute, and the engine moves it.

- Swapping: ``swapping`` pushes the hook in ``saving``. ``manager``, ``groups`` and
  ``prefetch_link`` override its timing, and ``pool`` can hold what is swapped.
- Checkpointing: ``checkpointing`` runs a ``frame`` for each call. ``replay_check`` compares a
  replay with the forward pass, from a ``sampler``'s samples and with ``scratch``'s exceptions.
- Selective checkpointing: ``selective`` asks a ``policy`` about each operator, keeps its results in
  ``cached``, and finds them again through ``calls``.
- Parts that a replay skips: ``excluding``, with ``excluded_results`` and ``excluded_saves``.
- ``wrappers`` puts any of these around a module, as a ``proxy``, and ``applying`` around many.

All of them reach the engine through a ``region``.
"""
