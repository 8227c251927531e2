"""Identical code folding (ICF). The entry point is `fold.fold_identical_code`."""
