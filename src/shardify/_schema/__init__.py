"""What a shard set's numbers mean: fields, classes, genes, encoders and hierarchies."""
