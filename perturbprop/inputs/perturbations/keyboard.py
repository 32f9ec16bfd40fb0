"""Which keys are hit in place of which, on a QWERTY keyboard."""

# Each row of letters is indented against the top one, by this many keys.
_ROWS = frozendict(qwertyuiop=0.0, asdfghjkl=0.25, zxcvbnm=0.75)
_PUNCTUATION = frozendict(zip(".,;:'\"!?-()", ",.:;\"'?!_[]", strict=True))


def _neighbours() -> frozendict[str, str]:
    places = {}
    for y, (row, indent) in enumerate(_ROWS.items()):
        for x, key in enumerate(row):
            places[key] = (x + indent, y)

    def are_adjacent(first: str, second: str) -> bool:
        return first != second and all(abs(a - b) <= 1 for a, b in zip(places[first], places[second], strict=True))

    lower = {key: "".join(other for other in places if are_adjacent(key, other)) for key in places}
    upper = {key.upper(): others.upper() for key, others in lower.items()}
    return frozendict({**lower, **upper, **_PUNCTUATION})


NEIGHBOURS = _neighbours()
