"""Orders atoms, sections and segments, and assigns their addresses."""
