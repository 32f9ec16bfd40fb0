"""The fused engine, which runs GPT-2, GPT-NeoX, Llama and Qwen2 in a layer loop of its own over their weights."""
