"""The `Tokens` collator, which gives each cell as a sequence of gene tokens.

collator.py has the presets, and options.py the options. gene_tables.py and renaming.py turn those
into arrays with a number for each gene. For each batch, tokeniser.py calls kernels.py, which builds
the sequences with the steps in ranking.py and random_choices.py, and then masking.py.
"""
