"""One self-contained HTML page for scores, or for a comparison. It needs no torch."""
