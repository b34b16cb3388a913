"""The `Tokens` collator, which gives each cell as a sequence of gene tokens.

collator.py has the options, and gene_tables.py turns them into arrays with a number for each gene.
kernels.py then builds the sequences, with the steps in ranking.py and random_choices.py.
"""
