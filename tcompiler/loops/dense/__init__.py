"""The loops of dense contractions."""
