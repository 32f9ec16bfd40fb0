"""What the project needs of a model's tokenizer: ids with their places in the text, and which of them are markup."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from tokenizers import Tokenizer
lazy from transformers import AutoTokenizer

from perturbprop.errors import InputError

# What a chat template gets for today's date, so that a prompt is the same on every day. It is Llama 3.1's default.
CHAT_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>[^"']*)(?P=quote)\s*\)""")
# Characters that seldom merge with what follows them: a line break, one of the private use area, and a digit.
_STAND_INS = ("\n", "\ue000", "0")
# Chat templates also use added tokens that the tokenizer does not call special, such as Qwen3's <think>.
_MARKUP = re.compile(r"<.+>|\[.+\]")
# Byte-level tokenizers write each printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Encoded(NamedTuple):
    """A text, its token ids without a BOS, and the character offset at which each token ends."""

    text: str
    ids: Int[np.ndarray, " pos"]
    ends: Int[np.ndarray, " pos"]

    def cut(self, length: int, whole_characters: bool = True) -> Encoded:
        """The first `length` tokens and the text that they cover."""
        if len(self.ids) <= length:
            return self
        while whole_characters and length and self.ends[length - 1] == self.ends[length]:
            length -= 1
        return Encoded(self.text[: self.ends[length - 1] if length else 0], self.ids[:length], self.ends[:length])


class Vocabulary:
    """A private copy of a tokenizer that adds nothing and cuts nothing. `size` counts the ids that the model embeds."""

    def __init__(self, tokenizer: Any, embedded: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                "This model has no fast tokenizer, and alignment needs its character offsets: "
                "boot the bridge with tokenizer=AutoTokenizer.from_pretrained(name)."
            )
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = tokenizer.split_special_tokens
        self._backend = backend
        # Weak, since the cache of vocabularies below is keyed by the tokenizer and must not keep it alive.
        self._tokenizer: Any = ref(tokenizer)
        self._added = backend.get_added_tokens_decoder()
        # The decoder may be a sequence of steps, which only its serialized form shows.
        self._byte_level = backend.decoder is not None and b'"ByteLevel"' in backend.decoder.__getstate__()
        self.sizes = len(tokenizer), embedded
        self.size = min(self.sizes)
        markup = (i for i, token in self._added.items() if token.special or _MARKUP.fullmatch(token.content))
        self.special = {*tokenizer.all_special_ids, *markup}
        bos = tokenizer.bos_token_id
        self.bos: int | None = bos if bos is not None and bos < self.size else None
        # The unknown token stands for a character of the user's text, unless it doubles as the end of text.
        unknown = {tokenizer.unk_token_id} - {bos, tokenizer.eos_token_id}
        self._markup = np.isin(np.arange(len(tokenizer)), list(self.special - unknown))

    def __getstate__(self) -> dict[str, Any]:
        """Pairs can be pickled. Only making new prompts needs the tokenizer, and that starts from a model."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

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

    @cached_property
    def line_breaks(self) -> frozenset[int]:
        """The ids that hold a line break."""
        return frozenset(token for token in range(self.size) if b"\n" in self.token_bytes(token))

    def is_markup(self, ids: Int[np.ndarray, " pos"]) -> Bool[np.ndarray, " pos"]:
        """Which tokens structure a text, as `<|im_start|>` does. No perturbation edits or moves them."""
        return self._markup[ids]

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        encoded = []
        for start in range(0, len(texts), 256):
            batch = list(texts[start : start + 256])
            for text, one in zip(batch, self._backend.encode_batch(batch, add_special_tokens=False), strict=True):
                ids = np.array(one.ids, dtype=np.int64)
                if ids.max(initial=0) >= self.size:
                    raise InputError(
                        f"A text holds the added token {self._backend.id_to_token(int(ids.max()))!r}, which is beyond "
                        f"the model's {self.size} embeddings: remove it, or call resize_token_embeddings on the model."
                    )
                encoded.append(Encoded(text, ids, _ends(text, one.offsets)))
        return encoded

    def encode_parts(self, text: str, cuts: Sequence[int]) -> Encoded:
        """A text whose parts between the cuts are each tokenized alone, so that no token reaches across a cut."""
        _, first_ids, first_ends = self.encode([text[: cuts[0]]])[0]
        ids, ends = [first_ids], [first_ends]
        for start, end in pairwise([*cuts, len(text)]):
            part = self._encode_continuation(text[start:end])
            ids.append(part.ids)
            ends.append(part.ends + start)
        return Encoded(text, np.concatenate(ids), np.concatenate(ends))

    def encode_after(self, prompt: str, answer: str) -> list[int]:
        """The tokens of `answer` where it continues `prompt`, whose own tokens stay as they are."""
        before, whole = (side.ids.tolist() for side in self.encode([prompt, prompt + answer]))
        if whole[: len(before)] == before:
            return whole[len(before) :]
        # The two merge into one token, as "walk" and "s" do.
        return self._encode_continuation(answer).ids.tolist()

    def _encode_continuation(self, text: str) -> Encoded:
        """A text that starts a new token but no new word.

        Alone, SentencePiece would put a space before it. So it is encoded after a stand-in character: the first one
        that neither merges with it nor, as a line break does under T5, turns into a space.
        """
        for stand_in in _STAND_INS:
            alone, whole = self.encode([stand_in, stand_in + text])
            count = len(alone.ids)
            kept_apart = np.array_equal(whole.ids[:count], alone.ids) and (whole.ends[:count] <= len(stand_in)).all()
            gained_space = self.label(whole.ids[count:].tolist()).startswith(" ") and not text[:1].isspace()
            if kept_apart and not gained_space:
                return Encoded(text, whole.ids[count:], whole.ends[count:] - len(stand_in))
        raise InputError(f"This tokenizer cannot continue a word with {text!r}: give token ids in place of the text.")

    def chat_prompt(self, message: str, system: str | None) -> str:
        """The chat template around a user's message, up to where the model's reply begins."""
        tokenizer = self._tokenizer()
        if not tokenizer.chat_template:
            raise InputError(
                "chat=True needs a chat template, and this model's tokenizer has none: "
                "use an instruction-tuned model, or a plain template without chat."
            )
        template = _with_fixed_date(tokenizer.get_chat_template())
        turns = [("system", system), ("user", message)]
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        try:
            return tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            remedy = "correct the template" if system is None else "move the system prompt into template="
            raise InputError(f"The model's chat template refuses this chat ({str(error)[:200]!r}): {remedy}.") from None

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer, as its makers published it, starts a text with a BOS.

        TransformerLens sets every tokenizer to add one, so the original is read again from its files. Of a tokenizer
        that was built in memory, only the arguments that it was built with are left.
        """
        tokenizer = self._tokenizer()
        settings = tokenizer.init_kwargs
        # The vocabulary's folder holds the very revision that was loaded.
        for source in filter(None, [os.path.dirname(settings.get("vocab_file") or ""), tokenizer.name_or_path]):
            for offline in (True, False):
                try:
                    original = AutoTokenizer.from_pretrained(source, local_files_only=offline, trust_remote_code=False)
                except OSError, ValueError:
                    continue
                return original("a")["input_ids"][0] == self.bos
        if tokenizer.name_or_path:
            raise InputError(
                f"Cannot read the tokenizer of {tokenizer.name_or_path!r} again, to see whether it adds a BOS: "
                "give load_task bos=True or bos=False."
            )
        return bool(settings.get("add_bos_token"))

    def decode(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(ids, skip_special_tokens=False)
        if "\ufffd" not in text:
            return text
        # The byte-fallback decoder replaces a whole run of byte tokens if any one of them is stray.
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    @cached_property
    def _adds_space(self) -> bool:
        """Whether encoding puts a space before a text and decoding takes it away, as SentencePiece does."""
        ids = self.encode(["a"])[0].ids.tolist()
        return self.label(ids) == " a" and self._backend.decode(ids) == "a"

    def spell(self, ids: Int[np.ndarray, " pos"]) -> Encoded:
        """The text of these very ids, with the place at which each ends. `encode` might give that text others."""
        decoder, text, ends = codecs.getincrementaldecoder("utf-8")(errors="replace"), "", []
        for count, token in enumerate(ids.tolist(), 1):
            text += decoder.decode(self.token_bytes(token), final=count == len(ids))
            # As in the tokenizer's own offsets, a token that holds part of a character ends where that character does.
            ends.append(len(text) + bool(decoder.getstate()[0]))
        added = int(self._adds_space and text.startswith(" "))
        return Encoded(text[added:], ids, np.array(ends, dtype=np.int64) - added)

    def token_bytes(self, token: int) -> bytes:
        name = self._names[token] if token < self.size else ""
        # Added tokens are stored as plain text, except that SentencePiece's, such as Gemma's runs of spaces, use its ▁.
        if token in self._added and (self._byte_level or token in self.special):
            return name.encode()
        if self._byte_level:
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


def _with_fixed_date(template: str) -> str:
    """A chat template with `CHAT_DATE` written out wherever it asks for today's.

    Hugging Face hands a template only plain data, so the function that it calls cannot be replaced.
    """
    template = _TODAY.sub(lambda call: call["quote"] + CHAT_DATE.strftime(call["format"]) + call["quote"], template)
    if "strftime_now(" in template:
        raise InputError(
            "The model's chat template prints today's date in a way that cannot be fixed, so its prompts would change "
            "from day to day: write the chat out in template=, and leave chat=False."
        )
    return template


def _ends(text: str, offsets: Sequence[tuple[int, int]]) -> Int[np.ndarray, " pos"]:
    """Where each token ends. A character that normalization merged into the one before it, as NFC does with a
    combining accent, is outside every token's offsets, and is given to the token that it follows."""
    ends = np.array([end for _, end in offsets], dtype=np.int64)
    if text.isascii() or not offsets:
        return ends
    ends, following = np.maximum.accumulate(ends), np.array([*(start for start, _ in offsets[1:]), len(text)])
    for token in np.flatnonzero(following > ends):
        ends[ends == ends[token]] += len(text[ends[token] : following[token]].rstrip())
    return ends


_VOCABULARIES: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()


@dataclass(frozen=True)
class Tokenization:
    """A model as the input layer sees it: its vocabulary, its BOS under a protocol, and its context length."""

    vocabulary: Vocabulary
    prefix: tuple[int, ...]
    context: int

    def prefix_for(self, ids: Int[np.ndarray, " pos"]) -> tuple[int, ...]:
        """The BOS that these tokens get: none if they start with a special token of their own, as a chat does."""
        return () if self.vocabulary.is_markup(ids[:1]).any() else self.prefix

    @property
    def room(self) -> int:
        """How many tokens of text fit after the BOS."""
        return self.context - len(self.prefix)

    @classmethod
    def of(cls, model: Any, protocol: str = "aligned") -> Tokenization:
        bridge = getattr(model, "bridge", model)
        if not hasattr(bridge, "cfg") or getattr(bridge, "tokenizer", None) is None:
            raise InputError(
                f"Expected a model with a tokenizer, not {type(model).__name__}: "
                "pass the result of pp.load_model, or a TransformerBridge."
            )
        vocabulary, embedded = _VOCABULARIES.get(bridge.tokenizer), len(bridge.embed.original_component.weight)
        if vocabulary is None or vocabulary.sizes != (len(bridge.tokenizer), embedded):
            vocabulary = _VOCABULARIES[bridge.tokenizer] = Vocabulary(bridge.tokenizer, embedded)
        wanted = protocol == "aligned" and bridge.cfg.default_prepend_bos
        prefix = (vocabulary.bos,) if wanted and vocabulary.bos is not None else ()
        config = getattr(bridge.original_model, "config", None)
        return cls(vocabulary, prefix, getattr(config, "max_position_embeddings", None) or bridge.cfg.n_ctx)
