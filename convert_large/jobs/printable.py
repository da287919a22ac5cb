"""Names from models and disks, as harmless text."""


def printable(text: object) -> str:
    """Spell out escape codes, line breaks and anything else that a terminal would act on."""
    string = str(text)
    if string.isprintable():
        return string
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in string)
