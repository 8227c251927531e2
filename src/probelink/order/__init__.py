"""Ordering of functions and data for startup, for compression, or by call graph.

The algorithms use only sizes, contents and names, so they are independent of the object file format. A *node* is the
index of one function or data item, and an *order* is a list of nodes.
"""
