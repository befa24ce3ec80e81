"""Callbacks for training libraries. Each module imports its library, which stays optional."""
