"""What the doctor records while a program runs."""
