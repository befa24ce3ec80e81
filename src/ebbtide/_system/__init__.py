"""What the machine allows: memory limits, ranks and the disk. It does not import torch."""
