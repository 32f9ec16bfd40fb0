"""Speed and memory targets, each beside its peer in one run: `python -m benchmarks --help`."""
