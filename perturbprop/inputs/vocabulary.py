"""Wraps a model's tokenizer, to give token ids with their places in the text, and to say which of them are markup."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import batched, pairwise
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, ref

import numpy as np
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from tokenizers import Tokenizer
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformers import AutoTokenizer, PreTrainedTokenizerBase

from perturbprop.errors import InputError

# A chat template gets this for today's date, so that a prompt is the same on every day. It is Llama 3.1's default.
CHAT_DATE = datetime(2024, 7, 26)
_CALL_FOR_TODAY = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>[^"']*)(?P=quote)\s*\)""")

# These characters seldom merge with what follows them: a line break, one of the private use area, and a digit.
_DUMMY_PREFIXES = ("\n", "\ue000", "0")
# Chat templates also use added tokens that the tokenizer does not call special, such as Qwen3's <think>.
_MARKUP = re.compile(r"<.+>|\[.+\]")
_WORD_POOL_IDS = 10_000
_TEXTS_PER_BATCH = 256

# Byte-level tokenizers write each printable byte as itself, and the others as the characters from U+0100 onwards.
_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_CHARACTER = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))


class HasBridge(Protocol):
    """An object that holds a TransformerLens bridge, as the result of `load_model` does."""

    @property
    def bridge(self) -> TransformerBridge: ...


# This package reads four things of a bridge: its tokenizer, its number of embeddings, its context length, and whether
# it prepends a BOS. `Tokenization.of` is the one place that does so.
type TokenizerSource = HasBridge | TransformerBridge


class Encoded(NamedTuple):
    """A text, its token ids without a BOS, and the character offset at which each token ends."""

    text: str
    ids: Int[np.ndarray, " pos"]
    ends: Int[np.ndarray, " pos"]

    def truncated(self, length: int, whole_characters: bool = True) -> Encoded:
        """Returns the first `length` tokens and the text that they cover.

        With `whole_characters`, it keeps fewer where the cut would fall between the byte tokens of one character.
        """
        if len(self.ids) <= length:
            return self
        if whole_characters:
            while length > 0 and self.ends[length - 1] == self.ends[length]:
                length -= 1
        text_end = self.ends[length - 1] if length > 0 else 0
        return Encoded(self.text[:text_end], self.ids[:length], self.ends[:length])


class Vocabulary:
    """A private copy of a model's tokenizer, which adds no special tokens and never truncates or pads.

    Attributes:
        sizes: How many ids the tokenizer has, and how many the model embeds. Either may be the larger.
        size: How many ids both of them know.
        special: The ids of the special tokens, and of added tokens in brackets.
        bos: The id of the BOS token, if the tokenizer has one that the model embeds.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, n_embeddings: int) -> None:
        self._backend = _plain_backend(tokenizer)
        # The reference is weak, since the cache of vocabularies is keyed by the tokenizer and must not keep it alive.
        self._tokenizer = ref(tokenizer)
        self._added = self._backend.get_added_tokens_decoder()
        # The decoder may be a sequence of steps, which only its serialized form shows.
        decoder = self._backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        self.sizes = (len(tokenizer), n_embeddings)
        self.size = min(self.sizes)

        self.special = set(tokenizer.all_special_ids)
        for token, added in self._added.items():
            if added.special or _MARKUP.fullmatch(added.content):
                self.special.add(token)
        bos = tokenizer.bos_token_id
        self.bos: int | None = bos if bos is not None and bos < self.size else None

        markup = set(self.special)
        # The unknown token stands for a character of the user's text, unless it doubles as the start or end of text.
        if tokenizer.unk_token_id not in (bos, tokenizer.eos_token_id):
            markup.discard(tokenizer.unk_token_id)
        self._markup = np.isin(np.arange(len(tokenizer)), list(markup))

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the weak reference, so that pairs can be pickled.

        Only making new prompts needs the original tokenizer, and that starts from a model.
        """
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _names(self) -> list[str]:
        """Lists each id's token as the tokenizer writes it, such as "Ġcat", and "" for an id that it does not use."""
        return [self._backend.id_to_token(token) or "" for token in range(self.size)]

    @cached_property
    def fingerprint(self) -> str:
        """Returns a checksum that is equal for tokenizers whose ids mean the same."""
        return hashlib.sha256("\0".join(self._names).encode()).hexdigest()[:16]

    @cached_property
    def ordinary(self) -> Int[np.ndarray, " token"]:
        """Returns every id that a perturbation may insert: the tokenizer has it, and it is not special."""
        return np.array([token for token, name in enumerate(self._names) if name and token not in self.special])

    @cached_property
    def word_pool(self) -> list[str]:
        """Returns the words that the `word` perturbation draws from.

        They are the tokens with ids below 10,000 that are alphabetic and longer than one letter, without their spaces.
        """
        tokens = self.ordinary[self.ordinary < _WORD_POOL_IDS].tolist()
        texts = self._backend.decode_batch([[token] for token in tokens])
        return [word for word in map(str.strip, texts) if word.isalpha() and len(word) > 1]

    @cached_property
    def line_breaks(self) -> frozenset[int]:
        """Returns the ids whose text holds a line break."""
        return frozenset(token for token in range(self.size) if b"\n" in self.token_bytes(token))

    def is_markup(self, ids: Int[np.ndarray, " pos"]) -> Bool[np.ndarray, " pos"]:
        """Returns which tokens structure a text, as `<|im_start|>` does. No perturbation edits or moves them."""
        return self._markup[ids]

    # From text to tokens

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Tokenizes each text."""
        encoded = []
        for batch in batched(texts, _TEXTS_PER_BATCH, strict=False):
            encodings = self._backend.encode_batch(list(batch), add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                ids = np.array(encoding.ids, dtype=np.int64)
                if ids.max(initial=0) >= self.size:
                    raise InputError(
                        f"A text holds the added token {self._backend.id_to_token(int(ids.max()))!r}, which is beyond "
                        f"the model's {self.size} embeddings: remove it, or call resize_token_embeddings on the model."
                    )
                encoded.append(Encoded(text, ids, _token_ends(text, encoding.offsets)))
        return encoded

    def encode_parts(self, text: str, boundaries: Sequence[int]) -> Encoded:
        """Tokenizes each part of a text between the boundaries alone, so that no token reaches across one."""
        [first] = self.encode([text[: boundaries[0]]])
        ids = [first.ids]
        ends = [first.ends]
        for start, end in pairwise([*boundaries, len(text)]):
            part = self._encode_continuation(text[start:end])
            ids.append(part.ids)
            ends.append(part.ends + start)
        return Encoded(text, np.concatenate(ids), np.concatenate(ends))

    def encode_after(self, prompt: str, answer: str) -> list[int]:
        """Returns the tokens of `answer` where it continues `prompt`, whose own tokens stay as they are."""
        alone, together = self.encode([prompt, prompt + answer])
        prompt_length = len(alone.ids)
        if np.array_equal(together.ids[:prompt_length], alone.ids):
            return together.ids[prompt_length:].tolist()
        # The end of the prompt and the start of the answer merged into one token, as "walk" and "s" do.
        return self._encode_continuation(answer).ids.tolist()

    def _encode_continuation(self, text: str) -> Encoded:
        """Tokenizes a text that starts a new token but no new word.

        Alone, SentencePiece would put a space before it. So it is encoded after a dummy character: the first one that
        neither merges with it nor, as a line break does under T5, turns into a space.
        """
        for dummy in _DUMMY_PREFIXES:
            alone, together = self.encode([dummy, dummy + text])
            dummy_length = len(alone.ids)
            dummy_keeps_ids = np.array_equal(together.ids[:dummy_length], alone.ids)
            dummy_keeps_ends = (together.ends[:dummy_length] <= len(dummy)).all()
            ids = together.ids[dummy_length:]
            gained_space = self.label(ids.tolist()).startswith(" ") and not text[:1].isspace()
            if dummy_keeps_ids and dummy_keeps_ends and not gained_space:
                return Encoded(text, ids, together.ends[dummy_length:] - len(dummy))
        raise InputError(f"This tokenizer cannot continue a word with {text!r}: give token ids in place of the text.")

    # From tokens to text

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of a whole sequence, special tokens included."""
        text = self._backend.decode(ids, skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text
        # The byte-fallback decoder replaces a whole run of byte tokens if any one of them is stray.
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def decode_with_ends(self, ids: Int[np.ndarray, " pos"]) -> Encoded:
        """Returns the text of these very ids, with the offset at which each ends. `encode` might give it other ids."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text = ""
        ends = []
        for position, token in enumerate(ids.tolist()):
            text += decoder.decode(self.token_bytes(token), final=position == len(ids) - 1)
            pending_bytes, _ = decoder.getstate()
            # As in the tokenizer's own offsets, a token that holds part of a character ends where that character does.
            ends.append(len(text) + 1 if pending_bytes else len(text))
        start = 1 if self._adds_space and text.startswith(" ") else 0
        return Encoded(text[start:], ids, np.array(ends, dtype=np.int64) - start)

    @cached_property
    def _adds_space(self) -> bool:
        """Returns whether encoding puts a space before a text and decoding takes it away, as SentencePiece does."""
        ids = self.encode(["a"])[0].ids.tolist()
        return self.label(ids) == " a" and self._backend.decode(ids) == "a"

    def token_bytes(self, token: int) -> bytes:
        """Returns the UTF-8 bytes that a token stands for, which may be only part of a character."""
        name = self._names[token] if token < self.size else ""
        # Added tokens are stored as plain text, except that SentencePiece's, such as Gemma's runs of spaces, use its ▁.
        if token in self._added and (self._byte_level or token in self.special):
            return name.encode()
        if self._byte_level:
            return name.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        # SentencePiece falls back on tokens such as <0x0A> for single bytes.
        if len(name) == len("<0x0A>") and name.startswith("<0x"):
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()

    def label(self, ids: Iterable[int]) -> str:
        r"""Returns the text of some tokens for display. Part of a character shows as its bytes, such as `\xf0\x9f`."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="backslashreplace")

    def labels(self, ids: Iterable[int]) -> list[str]:
        """Returns the label of each token, taken on its own."""
        return [self.label([token]) for token in ids]

    def labels_in_sequence(self, ids: Sequence[int]) -> list[str]:
        """Returns a sequence's text, cut at its tokens. A character that is split goes whole to its last token."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        last = len(ids) - 1
        return [decoder.decode(self.token_bytes(token), final=position == last) for position, token in enumerate(ids)]

    # What the original tokenizer adds to a prompt

    def chat_prompt(self, message: str, system: str | None) -> str:
        """Returns the chat template around a user's message, up to where the model's reply begins."""
        tokenizer: PreTrainedTokenizerBase = self._tokenizer()
        if not tokenizer.chat_template:
            raise InputError(
                "chat=True needs a chat template, and this model's tokenizer has none: "
                "use an instruction-tuned model, or a plain template without chat."
            )
        template = _with_fixed_date(tokenizer.get_chat_template())
        messages = []
        if system is not None:
            messages.append({"role": "system", "content": system})
        messages.append({"role": "user", "content": message})
        try:
            return tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            remedy = "correct the template" if system is None else "move the system prompt into template="
            raise InputError(f"The model's chat template refuses this chat ({str(error)[:200]!r}): {remedy}.") from None

    @cached_property
    def adds_bos(self) -> bool:
        """Returns whether the tokenizer, as its makers published it, starts a text with a BOS.

        TransformerLens sets every tokenizer to add one, so the original is read again from its files. Of a tokenizer
        that was built in memory, only the arguments that it was built with are left.
        """
        tokenizer: PreTrainedTokenizerBase = self._tokenizer()
        published = _load_again(tokenizer)
        if published is not None:
            return published("a")["input_ids"][0] == self.bos
        if tokenizer.name_or_path:
            raise InputError(
                f"Cannot read the tokenizer of {tokenizer.name_or_path!r} again, to see whether it adds a BOS: "
                "give load_task bos=True or bos=False."
            )
        return bool(tokenizer.init_kwargs.get("add_bos_token"))


def _plain_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """Returns a copy of a fast tokenizer's backend that does not truncate, pad or add special tokens."""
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
    return backend


def _load_again(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase | None:
    """Loads a tokenizer afresh from its files, or returns None if they cannot be found."""
    # The vocabulary file's folder is tried first, since it holds the very revision that was loaded.
    vocabulary_folder = os.path.dirname(tokenizer.init_kwargs.get("vocab_file") or "")
    for source in (vocabulary_folder, tokenizer.name_or_path):
        if not source:
            continue
        for offline in (True, False):
            try:
                return AutoTokenizer.from_pretrained(source, local_files_only=offline, trust_remote_code=False)
            except OSError, ValueError:
                continue
    return None


def _with_fixed_date(template: str) -> str:
    """Returns a chat template with `CHAT_DATE` written out wherever it asks for today's date.

    Hugging Face hands a template only plain data, so the function that it calls cannot be replaced.
    """

    def date_literal(call: re.Match[str]) -> str:
        return call["quote"] + CHAT_DATE.strftime(call["format"]) + call["quote"]

    template = _CALL_FOR_TODAY.sub(date_literal, template)
    if "strftime_now(" in template:
        raise InputError(
            "The model's chat template prints today's date in a way that cannot be fixed, so its prompts would change "
            "from day to day: write the chat out in template=, and leave chat=False."
        )
    return template


def _token_ends(text: str, offsets: Sequence[tuple[int, int]]) -> Int[np.ndarray, " pos"]:
    """Returns the character offset at which each token ends, from the tokenizer's (start, end) offsets.

    A character that normalization merged into the one before it, as NFC does with a combining accent, is outside every
    token's offsets. It is given to the token that it follows.
    """
    ends = np.array([end for _, end in offsets], dtype=np.int64)
    if text.isascii() or not offsets:
        return ends
    ends = np.maximum.accumulate(ends)
    next_starts = np.array([*(start for start, _ in offsets[1:]), len(text)])
    for position in np.flatnonzero(next_starts > ends):
        left_out = text[ends[position] : next_starts[position]].rstrip()
        # All the byte tokens of one character share an end, and move together.
        ends[ends == ends[position]] += len(left_out)
    return ends


@dataclass(frozen=True)
class Tokenization:
    """All that this package needs to know of a model, under one protocol.

    Attributes:
        vocabulary: The model's tokenizer.
        prefix: The tokens that go before a passage: the BOS, or none.
        context: The model's context length, in tokens.
    """

    vocabulary: Vocabulary
    prefix: tuple[int, ...]
    context: int

    def prefix_for(self, ids: Int[np.ndarray, " pos"]) -> tuple[int, ...]:
        """Returns the BOS that these tokens get: none if they start with a special token, as a chat does."""
        starts_with_markup = self.vocabulary.is_markup(ids[:1]).any()
        return () if starts_with_markup else self.prefix

    @property
    def room(self) -> int:
        """Returns how many tokens of text fit in the context after the BOS."""
        return self.context - len(self.prefix)

    @classmethod
    def of(cls, model: TokenizerSource, protocol: str = "aligned") -> Tokenization:
        """Reads a model's tokenization. Under the `paper` protocol, no passage gets a BOS."""
        bridge: TransformerBridge = getattr(model, "bridge", model)
        if not hasattr(bridge, "cfg") or getattr(bridge, "tokenizer", None) is None:
            raise InputError(
                f"Expected a model with a tokenizer, not {type(model).__name__}: "
                "pass the result of pp.load_model, or a TransformerBridge."
            )
        vocabulary = _cached_vocabulary(bridge.tokenizer, len(bridge.embed.original_component.weight))

        prefix: tuple[int, ...] = ()
        if protocol == "aligned" and bridge.cfg.default_prepend_bos and vocabulary.bos is not None:
            prefix = (vocabulary.bos,)

        hf_config = getattr(bridge.original_model, "config", None)
        context = getattr(hf_config, "max_position_embeddings", None) or bridge.cfg.n_ctx
        return cls(vocabulary, prefix, context)


_VOCABULARIES: WeakKeyDictionary[PreTrainedTokenizerBase, Vocabulary] = WeakKeyDictionary()


def _cached_vocabulary(tokenizer: PreTrainedTokenizerBase, n_embeddings: int) -> Vocabulary:
    """Returns a tokenizer's vocabulary, which is made again only after the user has added tokens or embeddings."""
    vocabulary = _VOCABULARIES.get(tokenizer)
    if vocabulary is None or vocabulary.sizes != (len(tokenizer), n_embeddings):
        vocabulary = Vocabulary(tokenizer, n_embeddings)
        _VOCABULARIES[tokenizer] = vocabulary
    return vocabulary
