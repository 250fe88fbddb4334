"""The maths. Needs only torch and numpy."""
