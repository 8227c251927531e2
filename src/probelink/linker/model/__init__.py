"""The tables and objects that represent a link, and their accessors."""
