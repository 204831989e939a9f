"""Finding a mixture's templates in whole images."""
