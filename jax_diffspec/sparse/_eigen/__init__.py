"""`eigsh`: a few eigenpairs of a Hermitian matrix, with derivatives."""
