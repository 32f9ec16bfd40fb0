"""Which keys are hit in place of which, on a QWERTY keyboard."""

_ROWS = [("qwertyuiop", 0.0), ("asdfghjkl", 0.25), ("zxcvbnm", 0.75)]  # each with its indent, in keys
_KEYS = {key: (x + indent, y) for y, (row, indent) in enumerate(_ROWS) for x, key in enumerate(row)}

NEIGHBOURS = {
    key: "".join(other for other, (u, v) in _KEYS.items() if other != key and abs(u - x) <= 1 and abs(v - y) <= 1)
    for key, (x, y) in _KEYS.items()
}
NEIGHBOURS |= {key.upper(): others.upper() for key, others in NEIGHBOURS.items()}
NEIGHBOURS |= {".": ",", ",": ".", ";": ":", ":": ";", "'": '"', '"': "'", "!": "?", "?": "!", "-": "_"}
NEIGHBOURS |= {"(": "[", ")": "]"}
