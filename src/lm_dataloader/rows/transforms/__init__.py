"""Changes to rows as they are read, such as another objective than the next token."""
