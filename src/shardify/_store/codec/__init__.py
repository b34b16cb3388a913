"""How samples are encoded as tar members, and decoded again."""
