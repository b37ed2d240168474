"""Networks that transformers lacks or gets wrong, written as ordinary transformers models."""
