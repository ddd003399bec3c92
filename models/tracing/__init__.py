"""Reading a Pyro program's trace, to learn which model it declares."""
