"""Every patch of torch, and every use of its private names."""
