"""Class-partitioned WebDataset shards, loaded fast at exact class ratios, with exact resume."""
