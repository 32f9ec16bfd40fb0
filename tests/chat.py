"""Tiny offline chat models, each with its plain Hugging Face twin and its tokenizer as TransformerLens never saw it."""

import copy
from functools import cache

from tests.models import boot, sentencepiece, tiny_hf, tokenizer

# As Llama 3's and Gemma's do, the second template trims each message and starts with a BOS.
TEMPLATES = {
    "bytes": "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}\n{% endfor %}<|endoftext|>bot\n\n",
    "sentencepiece": "<s>{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}<|turn|>",
}


@cache
def tiny_chat(kind):
    reader = copy.deepcopy(tokenizer() if kind == "bytes" else sentencepiece())
    reader.chat_template = TEMPLATES[kind]
    hf = tiny_hf("gpt2" if kind == "bytes" else "llama")
    return boot(hf, f"tiny-chat-{kind}", reader=reader), hf, reader


def chat_ids(reader, message, system=None):
    turns = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": message}]
    return reader.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
