"""All that only XLA's CPU back end needs. Nothing outside knows more of it than `target.Cpu`."""
