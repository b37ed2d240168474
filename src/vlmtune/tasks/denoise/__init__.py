"""The mixture-of-denoisers objective, on plain text."""
