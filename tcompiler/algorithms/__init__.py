"""Ready-made operations: a few lines of the language each, with no kernel of their own."""
