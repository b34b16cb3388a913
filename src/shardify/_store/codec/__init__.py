"""How samples are encoded as tar members, and decoded again. `docs/format.md` is the specification.

Writing joins `pieces` of bytes, which `tar`, `npy`, `packed` and `row_codec` provide. Reading finds
the `members` with `scan`, and turns them into columns with `decode`.
"""
