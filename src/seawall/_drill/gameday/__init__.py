"""`seawall drill`: one fault at a time under load, to see how far each one reaches."""
