"""Differentiable forms of the primitives. Higher layers call `functions`, or build on `tiled`."""
