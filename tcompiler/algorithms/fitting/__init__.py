"""What the decompositions share: checks of their input, and the loop that runs them."""
