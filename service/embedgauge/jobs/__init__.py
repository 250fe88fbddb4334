"""One job from start to end: score, explain, judge, compare."""
