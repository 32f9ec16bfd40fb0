"""The models, rates and shortlists that the paper used."""

MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B")
RATES = (0.05, 0.3, 0.5)
ATTACK_RATES = (0.05, 0.3)
SHORTLISTS = (1, 5, 10, 20, 50, 100)


def short_name(model: str) -> str:
    """Returns the last part of a Hub name or a folder's path, by which a model counts as one of the paper's."""
    return model.rstrip("/").rsplit("/", 1)[-1].lower()
