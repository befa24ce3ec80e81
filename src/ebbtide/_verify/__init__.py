"""The two sides of ``ebbtide verify``: a trial runs a program, and a verdict compares trials."""
