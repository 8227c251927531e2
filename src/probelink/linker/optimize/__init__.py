"""The passes that remove and merge atoms: dead stripping, literal merging, ICF and Objective-C metadata merging."""
