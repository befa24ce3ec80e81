"""Sessions: their options, their device, and the hints that a program gives them."""
