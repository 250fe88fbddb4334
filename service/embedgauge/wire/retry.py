"""Moved to `reply`."""

from embedgauge.wire.reply import retry_after as retry_after
