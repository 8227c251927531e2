"""Optional reports about a link, such as the map file, the dependency file and the reproducer."""
