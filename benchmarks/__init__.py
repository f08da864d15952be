"""Times limber beside other ways to run the same PyTorch code. Run `python -m benchmarks --help`."""
