"""Every private PyTorch name that limber uses, and every patch that it makes, so that a new release breaks one place."""
