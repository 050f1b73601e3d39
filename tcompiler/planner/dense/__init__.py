"""Dense contractions as matrix products: by BLAS, or in generated register tiles."""
