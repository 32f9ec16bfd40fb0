"""Greedy decoding, for any number of prompts at once.

The prompts share one batch and one KV cache. A reply that ends gives up its place, and a waiting prompt takes it, so
that the batch stays as large as the memory budget allows. This is known as continuous batching.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Batch, Intervention, Row
from perturbprop.engine.kv_cache import GrowingKVCache
from perturbprop.engine.memory import in_batches, is_out_of_memory, out_of_memory_on_one_passage
from perturbprop.engine.transfers import upload

# The KV cache may take this share of the memory budget. The rest is for the prompts that are about to join it.
CACHE_SHARE = 0.75

# Past this many rows, a step costs as much for each row as a larger one would.
_MOST_CPU_ROWS = 96
_MOST_DEVICE_ROWS = 512
# The KV cache is given room for this many steps, after which it is laid out again for the rows that are left.
_STEPS_OF_ROOM = 32
# A prompt joins only if the cache could hold the batch for this many more steps.
_STEPS_FORESEEN = 96
# Looking at the new tokens makes the host wait for a GPU. The first look comes after this many steps, and each later
# one after as many steps as all before it, as far as the room allows.
_FIRST_STEPS_UNSEEN = 8

type HasEnded = Callable[[Sequence[int]], bool]


class Prompt(NamedTuple):
    """A prompt to continue.

    Attributes:
        prefill: Its run, which must have kept the activations `Engine.prefix_names`.
        has_ended: Says whether the tokens written so far are a whole reply. By default a stop token ends it.
    """

    prefill: Run
    has_ended: HasEnded | None = None


@dataclass(eq=False)
class _Reply:
    """What has been written after one prompt so far."""

    prompt: Tokens
    patches: Sequence[Intervention]
    steps: int
    has_ended: HasEnded
    written: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def steps_left(self) -> int:
        return self.steps - len(self.written)

    def row(self) -> Row:
        """Returns the row that runs all its tokens from the start."""
        return Row(torch.cat([self.prompt, torch.tensor(self.written, dtype=torch.long)]), patches=self.patches)


class _Joining(NamedTuple):
    """A reply that is about to get a place in the batch, with the run of all its tokens."""

    reply: _Reply
    run: Run


def generate(engine: Engine, prompts: Iterable[Prompt], steps: int, bar: tqdm | None = None) -> list[list[int]]:
    """Continues each prompt by greedy decoding, and returns the new tokens.

    Args:
        engine: Runs the model.
        prompts: They are taken only as places become free, so a generator need hold few runs at a time.
        steps: How many tokens to add. A prompt gets fewer if the context has no room for them. A reply that ends
            earlier is filled up to its length with its last token.
        bar: Counts the tokens. Its total is lowered by those that a reply does not need.
    """
    decoder = _Decoder(engine, prompts, steps, bar)
    decoder.write_with_cache()
    decoder.write_without_cache()
    return [reply.written + reply.written[-1:] * reply.steps_left for reply in decoder.replies]


class _Decoder:
    """Writes the replies of one call of `generate`.

    Attributes:
        replies: The reply to each prompt that has been taken so far.
        active: The replies in the batch, in the order of the cache's rows.
        suspended: Replies that lost their place when the cache outgrew the memory. They are run again to rejoin.
        next_in_line: The next to join, which did not fit yet.
        unresumable: Replies that the engine cannot continue from a KV cache.
    """

    def __init__(self, engine: Engine, prompts: Iterable[Prompt], steps: int, bar: tqdm | None) -> None:
        self.engine = engine
        self.prompts = iter(prompts)
        self.steps = steps
        self.bar = bar
        self.most_rows = _MOST_CPU_ROWS if engine.device.type == "cpu" else _MOST_DEVICE_ROWS
        self.cache = GrowingKVCache(engine.prefix_names, engine.device)
        self.replies: list[_Reply] = []
        self.active: list[_Reply] = []
        self.suspended: deque[_Reply] = deque()
        self.next_in_line: _Joining | None = None
        self.unresumable: list[_Reply] = []

    # Taking prompts, and recording tokens

    def _peek(self) -> _Joining | None:
        """Returns the next reply that could join the batch, or None if there is none."""
        if self.next_in_line is None and self.suspended:
            reply = self.suspended.popleft()
            (run,) = self.engine.run([reply.row()], self.engine.prefix_names)
            self.next_in_line = _Joining(reply, run)
        while self.next_in_line is None and (prompt := next(self.prompts, None)) is not None:
            run = prompt.prefill
            # The last new token is never fed back in, so it needs no room in the context.
            steps = min(self.steps, self.engine.context - len(run.tokens) + 1)
            reply = _Reply(run.tokens, run.patches, steps, prompt.has_ended or self._ends_in_stop_token)
            self.replies.append(reply)
            if len(run.tokens) + steps - 1 <= self.engine.longest_resumed:
                self.next_in_line = _Joining(reply, run)
            else:
                self.unresumable.append(reply)
        return self.next_in_line

    def _ends_in_stop_token(self, written: Sequence[int]) -> bool:
        return written[-1] in self.engine.stop_tokens

    def _record(self, replies: Sequence[_Reply], columns: Sequence[Int[Tensor, " batch"]]) -> None:
        """Adds some steps' tokens to the replies, each up to its end."""
        for reply, tokens in zip(replies, torch.stack(list(columns), 1).tolist(), strict=True):
            for token in tokens:
                if reply.is_done:
                    break
                reply.written.append(token)
                reply.is_done = reply.steps_left == 0 or reply.has_ended(reply.written)
                if self.bar is not None:
                    self.bar.total -= self.steps - len(reply.written) if reply.is_done else 0
                    self.bar.update()

    def _greedy_tokens(self, outputs: Float[Tensor, "batch width"]) -> Int[Tensor, " batch"]:
        return self.engine.readout.logits(outputs.float()).argmax(-1)

    def _steps_unseen(self, steps_so_far: int) -> int:
        """Returns how many steps to make before the next look at their tokens."""
        return 1 if self.engine.device.type == "cpu" else max(_FIRST_STEPS_UNSEEN, steps_so_far)

    # With a KV cache

    def write_with_cache(self) -> None:
        """Takes all the prompts, and writes the replies that can be continued from a KV cache."""
        while self.active or self._peek():
            joining = self._choose_batch()
            replies = [*self.active, *(reply for reply, _ in joining)]
            try:
                self._lay_out(joining)
                self._use_room()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(replies) == 1:
                    raise out_of_memory_on_one_passage() from error
                self.most_rows = len(replies) // 2
                self.suspended.extend(reply for reply in replies if not reply.is_done)
                self.active = []
                self.cache = GrowingKVCache(self.engine.prefix_names, self.engine.device)

    def _rows_that_fit(self, replies: Sequence[_Reply], steps: int) -> int:
        """Returns how many rows the budget holds, if each is as long as the longest of these after some more steps."""
        longest = max(len(reply.prompt) + len(reply.written) for reply in replies)
        length = longest + min(steps, max(reply.steps_left for reply in replies))
        engine = self.engine
        floats_per_row = (
            length * engine.floats_per_position(engine.prefix_names)
            + engine.working_floats(length, length - 1)
            + engine.d_vocab
        )
        return min(self.most_rows, engine.fitting(floats_per_row, CACHE_SHARE))

    def _choose_batch(self) -> list[_Joining]:
        """Suspends the replies that no longer fit, and returns those that may join."""
        while self.active and len(self.active) > self._rows_that_fit(self.active, _STEPS_OF_ROOM):
            # The shortest reply costs the least to run again.
            shortest = int(self.cache.lengths.argmin())
            self.suspended.append(self.active[shortest])
            self._remove(shortest)

        joining: list[_Joining] = []
        replies = list(self.active)
        while not replies or len(replies) < self._rows_that_fit(replies, _STEPS_FORESEEN):
            candidate = self._peek()
            if candidate is None or len(replies) >= self._rows_that_fit([*replies, candidate.reply], _STEPS_FORESEEN):
                break
            joining.append(candidate)
            replies.append(candidate.reply)
            self.next_in_line = None
        return joining

    def _lay_out(self, joining: list[_Joining]) -> None:
        """Gives the joining replies their next token and their rows in the cache. It empties `joining`."""
        if joining:
            last_outputs = torch.stack([run.prediction.output[-1] for _, run in joining])
            self._record([reply for reply, _ in joining], [self._greedy_tokens(last_outputs)])
        self.active += [reply for reply, _ in joining if not reply.is_done]
        histories = [dict(run.activations) for reply, run in joining if not reply.is_done]
        joining.clear()
        if self.active:
            room = min(_STEPS_OF_ROOM, max(reply.steps_left for reply in self.active))
            self.engine.release_free_memory()
            self.cache.lay_out(histories, room)
            self.engine.release_free_memory()  # the old buffers leave holes that the larger new ones cannot fill

    def _use_room(self) -> None:
        """Makes steps until the cache is full, or until half the batch has ended while others wait."""
        n_at_first = len(self.active)
        while self.active and self.cache.room > 0:
            steps_so_far = min(len(reply.written) for reply in self.active) - 1
            steps_left = max(reply.steps_left for reply in self.active)
            self._make_steps(min(self._steps_unseen(steps_so_far), self.cache.room, steps_left))
            for index in reversed(range(len(self.active))):
                if self.active[index].is_done:
                    self._remove(index)
            if len(self.active) <= n_at_first // 2 and (self.suspended or self._peek()):
                break

    def _make_steps(self, count: int) -> None:
        """Adds some tokens to every active reply. The host waits only at the end."""
        engine = self.engine
        tokens = upload(np.array([reply.written[-1] for reply in self.active]), engine.device)
        # A reply that ends within these steps goes on to their end unread, and must not run past the context.
        positions = np.minimum(self.cache.lengths + np.arange(count)[:, None], engine.longest_resumed - 1)
        columns = []
        largest_outputs = []
        for step_positions in upload(positions, engine.device):
            batch = Batch.of_one_step(tokens, step_positions, self.cache)
            outputs = engine.forward_unchecked(batch, {})[:, 0]
            self.cache.advance()
            tokens = self._greedy_tokens(outputs)
            columns.append(tokens)
            largest_outputs.append(outputs.amax(-1, keepdim=True))
        engine.finite(torch.cat(largest_outputs))
        self._record(self.active, columns)

    def _remove(self, index: int) -> None:
        """Takes a reply out of the batch. As in the cache, the last one takes its place."""
        self.cache.remove(index)
        self.active[index] = self.active[-1]
        self.active.pop()

    # Without one

    def write_without_cache(self) -> None:
        """Writes the remaining replies. Such sequences cannot be padded, so only those of one length share a batch."""
        by_length = defaultdict(list)
        for reply in self.unresumable:
            by_length[len(reply.prompt)].append(reply)
        for length, replies in by_length.items():
            longest = length + replies[0].steps
            size = min(self.most_rows, self.engine.fitting(self.engine.working_floats(longest, 0)))
            for _ in in_batches(replies, size, self._write_in_full):
                pass

    def _write_in_full(self, replies: Sequence[_Reply]) -> None:
        # After a batch has run out of memory, some of its replies may have ended. The others are equally far on.
        replies = [reply for reply in replies if not reply.is_done]
        if not replies:
            return
        decoder = self.engine.decode_unresumable([reply.row() for reply in replies])
        while not all(reply.is_done for reply in replies):
            furthest = max(replies, key=lambda reply: len(reply.written))
            count = min(self._steps_unseen(len(furthest.written)), furthest.steps_left)
            self._record(replies, list(islice(decoder, count)))
