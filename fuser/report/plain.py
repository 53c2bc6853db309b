"""Names come from the model, so they may hold anything. This keeps them text."""


def printable(text: str) -> str:
    """Spell out what a terminal would obey or hide: escape codes, line breaks, direction overrides.

    Wrap the result in `rich.text.Text`, so that markup stays text too.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
