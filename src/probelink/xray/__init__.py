"""Records the execution traces of XRay-instrumented programs, and analyzes them."""
