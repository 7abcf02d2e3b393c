"""The devices behind one interface: which back end runs a batch, and whether it is right."""
