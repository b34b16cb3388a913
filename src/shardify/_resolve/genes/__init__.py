"""Deciding which genes a shard set has, and where each input's columns go among them.

`vocabulary.resolve_genes` is the entry point. It uses the other modules in this order:

    inputs      collects the distinct features of all inputs
    lists       reads the file of genes that `--genes` may name
    matching    decides which features are the same gene, and states the rule for that
    overlap     checks that the inputs share enough genes, and applies `--genes SHARE`
    positions   places the genes on the genome, from files that `annotations` reads
    var         builds the stored `var`

All of them hold genes in a `table.GeneTable`.
"""
