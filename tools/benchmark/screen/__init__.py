"""Converting, appending to and training on a large drug screen. `docs/scale.md` has the results."""
