"""Messages about undefined and duplicate symbols. These modules are imported only when such a symbol is reported."""
