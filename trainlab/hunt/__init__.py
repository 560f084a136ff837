"""Finding what went wrong: the guard, replay, suspects and the audit."""
