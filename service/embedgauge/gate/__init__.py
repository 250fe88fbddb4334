"""The release gate: two encoders on the same rows."""
