"""`Question`: one question of a task. `Prompt`: the text that a model's tokenizer makes of it."""

import json
from dataclasses import asdict, dataclass
from string import ascii_uppercase
from typing import NamedTuple

from perturbprop.errors import InputError
from perturbprop.inputs.vocabulary import Vocabulary


@dataclass(frozen=True)
class Question:
    """A question with its answers and the fixed text around it. It belongs to no model.

    Attributes:
        text: The only part that is perturbed.
        accepted: The correct answers. The first is the one whose log-probability is measured.
        options: The choices' own texts, if there are choices.
        answer: Which of the options is correct.
        lettered: Whether the prompt lists the options under letters, so that the letters are scored.
        before: The few-shot text, and the filled template up to the question.
        after: The filled template from the question on.
        chat: Whether all that is a user's message, to be put into the model's chat template.
        system: The chat's system prompt.
        bos: Whether a prompt that is no chat starts with a BOS. None leaves that to the tokenizer.
    """

    text: str
    accepted: tuple[str, ...]
    options: tuple[str, ...] = ()
    answer: int | None = None
    lettered: bool = False
    before: str = ""
    after: str = ""
    chat: bool = False
    system: str | None = None
    bos: bool | None = None

    @property
    def choices(self) -> tuple[str, ...]:
        """The texts that are scored: the options, or their letters."""
        return tuple(ascii_uppercase[: len(self.options)]) if self.lettered else self.options

    @property
    def correct(self) -> str:
        """The text whose log-probability is measured."""
        return self.accepted[0] if self.answer is None else self.choices[self.answer]

    def other_choices(self, choice: str) -> list[str]:
        """Returns the choices that differ from this one. A data set may list one text twice, or under two letters."""
        text_of = {scored: option.strip() for scored, option in zip(self.choices, self.options, strict=True)}
        return [other for other, text in text_of.items() if text != text_of.get(choice)]

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Question:
        fields = json.loads(text)
        return cls(**fields | {"accepted": tuple(fields["accepted"]), "options": tuple(fields["options"])})


class Prompt(NamedTuple):
    """A question as one model reads it: `head`, the question, then `tail`. `joiner` comes before an answer."""

    question: Question
    head: str
    tail: str
    joiner: str

    def around(self, question: str) -> str:
        """Returns the whole prompt for a question's text."""
        return self.head + question + self.tail

    def inside(self, prompt: str) -> str:
        """Returns the question's text in a whole prompt."""
        return prompt[len(self.head) : len(prompt) - len(self.tail)]

    def joined(self, answer: str) -> str:
        """Returns an answer as it follows the prompt. One that brings its own space gets no second."""
        return answer if answer.startswith(" ") else self.joiner + answer


def render(question: Question, vocabulary: Vocabulary) -> tuple[Prompt, str]:
    """Returns the prompt, and the question as it stands there, which may have lost spaces at its ends."""
    if question.chat:
        return _render_chat(question, vocabulary)
    # Tokenizers attach a space to the word after it, so the prompt's last spaces belong to the answer.
    whole = question.before + question.text + question.after
    kept = whole.rstrip(" ")
    joiner = whole.removeprefix(kept)
    if not joiner and not kept.endswith(("\n", "\r")):
        joiner = " "
    start = len(question.before)
    end = start + len(question.text)
    return Prompt(question, kept[:start], kept[end:], joiner), kept[start:end]


def _render_chat(question: Question, vocabulary: Vocabulary) -> tuple[Prompt, str]:
    def chat(text: str) -> str:
        return vocabulary.chat_prompt(question.before + text + question.after, question.system)

    # The question's own text may also occur in the template or the examples, so a stand-in finds its place.
    stand_in = "\ue000question\ue000"
    head, found, tail = chat(stand_in).partition(stand_in)
    whole = chat(question.text)
    holds_question = found and whole.startswith(head) and whole.endswith(tail)
    if question.text.strip() and not holds_question:
        raise InputError(
            "The model's chat template does not hold the question once and unchanged: "
            "write the chat out in template=, and leave chat=False."
        )
    prompt = Prompt(question, head, tail, "")
    return prompt, prompt.inside(whole)
