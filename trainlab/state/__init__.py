"""The state that training changes: finding, undoing, saving and loading it."""
