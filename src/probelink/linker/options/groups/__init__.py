"""The rows of the option table, with one module for each group of --help. `options/table.py` describes a row."""
