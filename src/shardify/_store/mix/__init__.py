"""Reading several shard sets as one, or one in the genes and codes of another."""
