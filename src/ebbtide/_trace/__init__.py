"""Recorded steps: their dataclasses, their file, and plans and forecasts made from them."""
