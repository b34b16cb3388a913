"""What both halves mean: fields, classes, hierarchies, genes and filter expressions."""
