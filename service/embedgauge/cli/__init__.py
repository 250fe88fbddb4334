"""The `embedgauge` command."""
