"""Running an unmodified program in this process, as ``ebbtide run`` and ``verify`` do."""
