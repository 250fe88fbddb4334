"""One design for the report file and the service's pages. It needs no torch."""

import re

# Controls, lone surrogates, line separators, whatever reorders the text after it, and the BOM.
# Joiners and wide or unbreakable spaces are part of Persian, Japanese and emoji, and stay.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def printable(text: object) -> str:
    """Users' text with its control characters spelled out, so that nothing obeys them."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], str(text))
