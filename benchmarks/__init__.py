"""Speed, memory and calibration targets. Run one with `python -m benchmarks.NAME`."""
