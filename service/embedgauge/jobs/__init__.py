"""A job from start to end: read its data, then score, judge or compare it."""
