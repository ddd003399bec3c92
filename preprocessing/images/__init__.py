"""Reading images, shrinking them to the working size, and enlarging labels again."""
