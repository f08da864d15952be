"""Every private PyTorch name that limber uses, and every patch to PyTorch, so that a new release breaks one place."""
