"""What the project needs of a model's tokenizer, with users' text kept as text."""

import codecs
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

from perturbprop.errors import InputError

# Byte-level tokenizers write each printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Encoded(NamedTuple):
    """A text, its token ids without a BOS, and the character offset at which each token ends."""

    text: str
    ids: Int[np.ndarray, " pos"]
    ends: Int[np.ndarray, " pos"]

    def cut(self, length: int, whole_characters: bool = True) -> "Encoded":
        """The first `length` tokens and the text that they cover."""
        if len(self.ids) <= length:
            return self
        while whole_characters and length and self.ends[length - 1] == self.ends[length]:
            length -= 1
        return Encoded(self.text[: self.ends[length - 1] if length else 0], self.ids[:length], self.ends[:length])


class Vocabulary:
    """A private copy of a tokenizer that adds nothing, cuts nothing and reads `<|endoftext|>` as letters."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                "This model has no fast tokenizer, and alignment needs its character offsets: "
                "boot the bridge with tokenizer=AutoTokenizer.from_pretrained(name)."
            )
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = True
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.size = len(tokenizer)
        self.special = {*tokenizer.all_special_ids, *(i for i, token in self._added.items() if token.special)}
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id

    @cached_property
    def _names(self) -> list[str]:
        return [self._backend.id_to_token(i) or "" for i in range(self.size)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return hashlib.sha256("\0".join(self._names).encode()).hexdigest()[:16]

    @cached_property
    def ordinary(self) -> Int[np.ndarray, " token"]:
        """Every id that a perturbation may insert: the tokenizer has it, and it is not special."""
        return np.array([i for i, name in enumerate(self._names) if name and i not in self.special])

    @cached_property
    def word_pool(self) -> list[str]:
        """The ids below 10,000, decoded and stripped, that are alphabetic and longer than one letter."""
        words = self._backend.decode_batch([[i] for i in self.ordinary[self.ordinary < 10_000].tolist()])
        return [word for word in map(str.strip, words) if word.isalpha() and len(word) > 1]

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        encoded = []
        for start in range(0, len(texts), 256):
            batch = list(texts[start : start + 256])
            for text, one in zip(batch, self._backend.encode_batch(batch, add_special_tokens=False), strict=True):
                ends = np.array([end for _, end in one.offsets], dtype=np.int64)
                encoded.append(Encoded(text, np.array(one.ids, dtype=np.int64), ends))
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        name = self._names[token] if token < self.size else ""
        if token in self._added:
            return name.encode()
        if isinstance(self._backend.decoder, ByteLevel):
            return name.translate(_BYTE_OF).encode("latin-1")
        if len(name) == 6 and name.startswith("<0x"):
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()

    def label(self, ids: Iterable[int]) -> str:
        r"""The text of some tokens. Part of a character shows as its bytes, such as `\xf0\x9f`."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="backslashreplace")

    def labels(self, ids: Iterable[int]) -> list[str]:
        return [self.label([token]) for token in ids]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A sequence's text, cut at its tokens. A character that is split goes whole to the token that ends it."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        return [decoder.decode(self.token_bytes(token), final=n == len(ids)) for n, token in enumerate(ids, 1)]


_VOCABULARIES: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()


@dataclass(frozen=True)
class Tokenization:
    """A model as the input layer sees it: its vocabulary, its BOS under a protocol, and its context length."""

    vocabulary: Vocabulary
    prefix: tuple[int, ...]
    context: int

    @property
    def room(self) -> int:
        """How many tokens of text fit."""
        return self.context - len(self.prefix)

    @classmethod
    def of(cls, model: Any, protocol: str = "aligned") -> "Tokenization":
        bridge = getattr(model, "bridge", model)
        if not hasattr(bridge, "cfg") or getattr(bridge, "tokenizer", None) is None:
            raise InputError(
                f"Expected a model with a tokenizer, not {type(model).__name__}: "
                "pass the result of pp.load_model, or a TransformerBridge."
            )
        vocabulary = _VOCABULARIES.get(bridge.tokenizer)
        if vocabulary is None or vocabulary.size != len(bridge.tokenizer):
            vocabulary = _VOCABULARIES[bridge.tokenizer] = Vocabulary(bridge.tokenizer)
        wanted = protocol == "aligned" and bridge.cfg.default_prepend_bos
        prefix = (vocabulary.bos,) if wanted and vocabulary.bos is not None else ()
        context = getattr(bridge.original_model.config, "max_position_embeddings", None) or bridge.cfg.n_ctx
        return cls(vocabulary, prefix, context)
