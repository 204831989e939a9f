"""Finding compositions in images, bottom-up and then top-down."""
