"""Front ends, which turn what users write into Expr."""
