"""Speed, memory and accuracy, each beside its target. Run `python -m benchmarks [NAME…]` on an idle machine."""
