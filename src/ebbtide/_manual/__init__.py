"""The manual controls. They decide which tensors are saved; the engine moves them."""
