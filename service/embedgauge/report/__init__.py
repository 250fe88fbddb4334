"""One self-contained HTML page for scores, or for a comparison. It needs no torch."""


def printable(text: object) -> str:
    """Users' text with its control characters spelled out, so that a terminal cannot obey it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
