"""What the tools that trace a program need of our ops."""
