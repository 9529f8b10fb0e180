"""The bootstrap and stability under case-dropping. Both repeat a fit by its `Refitter`."""
