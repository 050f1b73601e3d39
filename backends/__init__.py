"""Back ends, which print Loops and run plans. They decide nothing."""
