"""The backends and the choice between them. Higher layers call `primitives`."""
