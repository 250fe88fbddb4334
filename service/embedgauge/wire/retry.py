"""The Retry-After header."""

import time
from email.utils import parsedate_to_datetime


def retry_after(header: str) -> float:
    """The seconds that it asks for, as a number or a date; 0 where it is neither."""
    try:
        if header.isdecimal():
            return float(header)
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
