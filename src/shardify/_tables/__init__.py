"""Tables: Arrow and pandas, reading users' tables, and filter expressions."""
