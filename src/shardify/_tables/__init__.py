"""Tables, for all the layers above.

- `text`, `user_tables` and `numbers` read the text files and tables that users give.
- `frames`, `merging` and `arrow` stack `obs` and `var` tables, and store them as parquet.
- `kinds` finds the columns in which stacked tables have different kinds of values.
- `values` turns the values of a column into class names.
- `expressions`, `comparisons` and `where` select rows.
"""
