"""`annotate`: adding or replacing obs columns of a finished shard set.

`table` reads the user's table, `matching` finds each sample's row of it, and `values` gives its
columns their types. `columns` compares them with the stored ones, which `saved_text` recognises in
a text file, and `publishing` writes the result. `annotator` runs these steps. One column is in
memory at a time.
"""
