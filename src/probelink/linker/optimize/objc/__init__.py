"""Merges and compacts the metadata of the Objective-C and Swift runtimes."""
